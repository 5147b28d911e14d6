// Casts a convolution as a matrix product that needs no copy of the patches.
//
// A *block* of the source is copied, with its padding, into a buffer that fits the cache. A *row*
// of the product is then a place in that buffer, and a table gives the offsets of its patch. The
// *columns* are the output channels. A product is quickest with a whole *panel* of vectors for each
// number that it loads, and two things fill one where the channels are few. A row can make several
// neighbouring outputs `together`, from a wider patch. And a *step* can take `depth` neighbouring
// entries of the patch, each in a lane of its own, whose sums are joined at the end.
//
// A filter that is 3 or 5 high can use Winograd's transform along that axis (Lavin and Gray 2016).
// Six lines of the source become six *points*, each of which meets a filter that is one high. Their
// six products give a *tile* of 4 or 2 lines of outputs, for which plain sums take twelve or ten.

#pragma once

#include "geometry.h"

namespace bayesconv {

// The floats of a block's buffer, if they can be so few, and the most that are allowed.
constexpr Index kBuffer = 1 << 16, kMaxBuffer = 1 << 28;

// The rows that are multiplied at once, and the most entries in a step.
constexpr int kAtOnce = 6, kMaxDepth = 8;

// The transform evaluates polynomials at 0, infinity and plus and minus these two, which round
// less than 1 and 2 would.
constexpr int kPoints = 6;
constexpr float kNear = 0.625, kFar = 1.5;

// The floats in a vector, and the vectors in a panel.
struct Vectors {
  Index lanes, per_panel;
};

// Along one axis, output `j` of `count` goes to `first + j * spacing`. It reads the source, which
// has `size` entries, at `j * step + offset` for each tap, in rising order.
struct Line {
  struct Tap {
    Index offset, filter_index;
  };
  Index count, first, spacing, size, step;
  std::vector<Tap> taps;
};

using Lines = std::array<Line, 3>;

// Some examples and cells of one group of one kernel. A cell holds what one row makes, or the rows
// that are pooled.
struct Block {
  Index kernel, group, example, examples;
  Triple first, cells;
};

// Where a cell's `lines` of `columns` go, from the start of its block.
struct Cell {
  Index target;
  std::int32_t columns, lines;
};

// A block's cells, and where each of their rows reads in the buffer. A few idle rows follow.
struct Rows {
  std::vector<Cell> cells;
  std::vector<std::int32_t> sources;
};

enum class Result { kOutput, kInputGradient, kFilterGradient };

// One pass of the filter over a source. The forward pass and the filter's gradient are one each;
// the input's gradient takes one for each phase of the strides.
class Sweep {
 public:
  Geometry g;
  Lines lines;
  Layout source, target;
  // The channels that it reads and makes, and how far apart they lie in the kernel.
  Index in, out, in_step, out_step;
  Vectors vectors;
  // The lines of a tile, or 1 without the transform, and the products that a row takes.
  Index tile = 1, points = 1;
  // The rows of a cell, and the columns times the depth, rounded up to whole vectors.
  Index together = 1, depth = 1, window, width;
  // Whether the steps take the kernel's rows in turn, and its columns fill whole vectors.
  bool is_in_order;
  // The outputs in a cell, the cells in all and in a whole block, and the taps' range.
  Triple cell, cells, block, lowest{}, span{};
  Index block_examples = 1;
  // How far apart the buffer holds neighbours, and its size.
  Layout buffer{};
  Index buffer_size;
  // Where each step of a product starts, from the start of its row.
  std::vector<std::int32_t> steps;

  Sweep(const Geometry& geometry, const Lines& along, Result result, Vectors given, Index threads)
      : g(geometry), lines(along), vectors(given) {
    const bool is_backward = result == Result::kInputGradient;
    source = g.x, target = g.y, in = g.in, out = g.out, in_step = g.groups * g.out, out_step = 1;
    if (is_backward) std::swap(source, target), std::swap(in, out), std::swap(in_step, out_step);
    choose_tile(result == Result::kFilterGradient ? std::max<Index>(g.examples / 8, 1) : 1);
    cell = g.pool, window = cell[0] * (tile > 1 ? 1 : cell[1]) * cell[2];
    choose_filling();
    cell[1] = std::max(cell[1], tile), cell[2] *= together;
    width = divide_up(together * out * depth, vectors.lanes) * vectors.lanes;
    for (int a = 0; a < 3; ++a) {
      cells[a] = divide_up(kept(a), cell[a]);
      offsets_[a] = offsets(a, a == 2 ? together : 1);
      const std::vector<Index> own = offsets(a, 1);
      if (!own.empty()) lowest[a] = own.front(), span[a] = own.back() - own.front() + 1;
    }
    is_in_order = !is_backward && together == 1 && in % depth == 0 && width == out * depth;
    choose_block(threads);
    for (Index d : offsets_[0])
      for (Index h : offsets_[1])
        for (auto [first, count] : runs(offsets_[2]))
          add_steps(place(buffer, {d - lowest[0], h - lowest[1], first - lowest[2]}), count * in,
                    tile == 1 || h == lowest[1]);
  }

  static Index place(const Layout& layout, const Triple& at) {
    return at[0] * layout.axis[0] + at[1] * layout.axis[1] + at[2] * layout.axis[2];
  }

  Index source_start(const Block& b, int a) const {
    return b.first[a] * cell[a] * lines[a].step + lowest[a];
  }

  // How much of the source so many cells read along an axis.
  Index extent(int a, Index count) const {
    return (count * cell[a] - 1) * lines[a].step + std::max<Index>(span[a], 1);
  }

  // How much of the buffer they take.
  Index held(int a, Index count) const {
    return a == 1 && tile > 1 ? count * kPoints : extent(a, count);
  }

  // Those of one group of one kernel.
  Index blocks() const {
    Index count = divide_up(g.examples, block_examples);
    for (int a = 0; a < 3; ++a) count *= divide_up(cells[a], block[a]);
    return count;
  }

  // `matrix` counts the groups of all the kernels.
  Block block_at(Index matrix, Index index) const {
    Block found{matrix / g.groups, matrix % g.groups, 0, 0, {}, {}};
    for (int a = 2; a >= 0; --a) {
      const Index count = divide_up(cells[a], block[a]);
      found.first[a] = index % count * block[a], index /= count;
      found.cells[a] = std::min(block[a], cells[a] - found.first[a]);
    }
    found.example = index * block_examples;
    found.examples = std::min(block_examples, g.examples - found.example);
    return found;
  }

  Index target_of(const Block& b) const {
    Triple at;
    for (int a = 0; a < 3; ++a) at[a] = lines[a].first + b.first[a] * target_step(a);
    return b.kernel * target.kernel + b.example * target.example + b.group * out +
           place(target, at);
  }

  // How many outputs a block has along an axis, before pooling. That fixes its rows.
  Index outputs_of(const Block& b, int a) const {
    return std::min(b.cells[a] * cell[a], kept(a) - b.first[a] * cell[a]);
  }

  void list_rows(const Block& b, Rows& rows) const {
    rows.sources.clear(), rows.cells.clear();
    std::vector<Index> members;
    for (Index i = 0, high = tile > 1 ? 1 : g.pool[1]; i < window; ++i) {
      const Triple at{i / g.pool[2] / high, i / g.pool[2] % high, i % g.pool[2]};
      members.push_back(
          place(buffer, {at[0] * lines[0].step, at[1] * lines[1].step, at[2] * lines[2].step}));
    }
    Triple read, written;
    for (int a = 0; a < 3; ++a) {
      read[a] = block[a] > 1 ? (held(a, 2) - held(a, 1)) * buffer.axis[a] : 0;
      written[a] = block[a] > 1 ? target_step(a) * target.axis[a] : 0;
    }
    const Index high = outputs_of(b, 1), wide = outputs_of(b, 2);
    for (Index e = 0; e < b.examples; ++e)
      for (Index d = 0; d < b.cells[0]; ++d)
        for (Index h = 0; h < b.cells[1]; ++h) {
          const std::int32_t height = std::min(cell[1], high - h * cell[1]) / g.pool[1];
          for (Index w = 0; w < b.cells[2]; ++w) {
            for (Index member : members)
              rows.sources.push_back(e * buffer.example + d * read[0] + h * read[1] + w * read[2] +
                                     member);
            rows.cells.push_back(
                {e * target.example + d * written[0] + h * written[1] + w * written[2],
                 std::int32_t(std::min(together, wide - w * cell[2]) * out), height});
          }
        }
    rows.sources.resize(rows.sources.size() + kAtOnce);
  }

  // A matrix is packed panel by panel, and each of those step by step. The last may be narrower.
  Index whole_panel() const { return vectors.per_panel * vectors.lanes; }
  Index panel_width(Index start) const { return std::min(whole_panel(), width - start); }

  // The floats that hold one row's columns, and a vector that may be read or written past them.
  Index row_size() const { return (divide_up(together * out, vectors.lanes) + 1) * vectors.lanes; }

  // The steps of a matrix before any transform, and those of one line of the filter.
  Index height() const { return height_; }
  Index steps_in_line() const { return steps.size() / offsets_[0].size(); }

  // The cells whose sums are made before any is stored. Few keep the sums in the first cache, and
  // many make better use of weights that do not fit there.
  Index chunk() const {
    const bool are_small = points * row_size() <= 48;
    const Index rows = are_small || Index(steps.size()) * points * width > 50000 ? 96 : 24;
    return divide_up(rows, kAtOnce * window) * kAtOnce;
  }

  // Where a matrix begins in the kernel.
  Index start_of(Index matrix) const {
    const Index rows = g.filter[0] * g.filter[1] * g.filter[2] * g.in;
    return (matrix / g.groups * rows * g.groups + matrix % g.groups) * g.out;
  }

  // Calls `visit(place in the packed matrix, place in the kernel, count)` for runs of weights,
  // which lie `depth` apart in a matrix of `height` steps.
  template <typename Visit>
  void weights(Index matrix, Index height, Visit visit) const {
    const Index tap_size = g.in * g.groups * g.out;
    const Index start = start_of(matrix);
    for (const Line::Tap& d : lines[0].taps)
      for (const Line::Tap& h : lines[1].taps)
        for (const Line::Tap& w : lines[2].taps)
          for (Index output = 0; output < together; ++output) {
            const Index plane = rank_of(0, d.offset) * offsets_[1].size() + rank_of(1, h.offset);
            const Index row =
                plane * offsets_[2].size() + rank_of(2, w.offset + output * lines[2].step);
            const Index tap =
                (d.filter_index * g.filter[1] + h.filter_index) * g.filter[2] + w.filter_index;
            for (Index channel = 0, count; channel < out; channel += count) {
              const Index lane = (output * out + channel) * depth, within = lane % whole_panel();
              const Index panel = lane - within, own = panel_width(panel);
              count = std::min(out - channel, (own - within) / depth);
              for (Index c = 0; c < in; ++c) {
                const Slot slot = slots_[row * in + c];
                visit(panel * height + slot.step * own + within + slot.lane,
                      start + tap * tap_size + c * in_step + channel * out_step, count);
              }
            }
          }
  }

 private:
  struct Slot {
    std::int32_t step, lane;
  };
  std::array<std::vector<Index>, 3> offsets_;
  // One for each entry of a patch.
  std::vector<Slot> slots_;
  std::int32_t height_ = 0;

  // The outputs along an axis that lie in a whole window of the pooling.
  Index kept(int a) const { return lines[a].count / g.pool[a] * g.pool[a]; }

  // The first and the count of each stretch of consecutive offsets.
  static std::vector<std::pair<Index, Index>> runs(const std::vector<Index>& offsets) {
    std::vector<std::pair<Index, Index>> found;
    for (Index offset : offsets) {
      if (found.empty() || found.back().first + found.back().second != offset)
        found.push_back({offset, 0});
      ++found.back().second;
    }
    return found;
  }

  // The last step overlaps the one before it, so that none reads outside the patch.
  void add_steps(Index start, Index entries, bool are_taken) {
    for (Index entry = 0; entry < entries;) {
      const Index first = std::min(entry, entries - depth);
      for (; entry < first + depth; ++entry)
        slots_.push_back({height_, std::int32_t(entry - first)});
      if (++height_; are_taken) steps.push_back(start + first);
    }
  }

  Index target_step(int a) const { return lines[a].spacing * cell[a] / g.pool[a]; }

  Index rank_of(int a, Index offset) const {
    return std::lower_bound(offsets_[a].begin(), offsets_[a].end(), offset) - offsets_[a].begin();
  }

  // What so many neighbouring outputs read along an axis, in order.
  std::vector<Index> offsets(int a, Index outputs) const {
    std::vector<Index> found;
    for (const Line::Tap& tap : lines[a].taps)
      for (Index i = 0; i < outputs; ++i) found.push_back(tap.offset + i * lines[a].step);
    std::sort(found.begin(), found.end());
    found.erase(std::unique(found.begin(), found.end()), found.end());
    return found;
  }

  // Only a sum over the examples counts their rows, so many times: an example's own result must not
  // depend on their number.
  void choose_tile(Index times) {
    const Index taps = lines[1].taps.size(), made = kPoints + 1 - taps;
    if ((taps != 3 && taps != 5) || lines[1].step > 1 || runs(offsets(1, 1)).size() > 1 ||
        g.pool[1] > 2)
      return;
    const Index tiles = divide_up(kept(1), made);
    const double entries = 1.0 * lines[0].taps.size() * lines[2].taps.size() * in;
    const double saved = entries * (1.0 * taps * kept(1) - kPoints * tiles);
    // The transforms cost about as much as six more entries, and those of the weights need rows.
    if (saved > 6 * kPoints * tiles && 1.0 * times * kept(0) * tiles * kept(2) >= 12)
      tile = made, points = kPoints;
  }

  // The `together` and `depth` that should take the fewest cycles.
  void choose_filling() {
    double least = -1;
    const double lines_of_patch = lines[0].taps.size() * (tile > 1 ? 1 : lines[1].taps.size());
    for (Index count = 1;
         count == 1 || (g.pool[2] == 1 && count * out <= whole_panel() && count <= 16); ++count) {
      const auto stretches = runs(offsets(2, count));
      for (Index deep = 1; deep <= std::min<Index>(kMaxDepth, vectors.lanes); deep *= 2) {
        double taken = 0;
        bool fits = true;
        for (auto [first, length] : stretches)
          taken += divide_up(length * in, deep), fits &= length * in >= deep;
        if (!fits) break;
        // A step takes half a cycle for each vector, or else the time of its loads.
        const Index filled = divide_up(count * out * deep, vectors.lanes);
        const Index panels = divide_up(filled, vectors.per_panel);
        const double step = std::max(0.5 * filled, 0.3 * vectors.per_panel * panels + 0.2 * filled);
        const double ending = 8 + 4 * panels + (deep > 1 ? 2.0 * filled * (deep - 1) / deep : 0) +
                              2 * (count > 1) * count;
        const double cost =
            (lines_of_patch * taken * step + ending) * divide_up(lines[2].count, count);
        if (least < 0 || cost < 0.97 * least) least = cost, together = count, depth = deep;
      }
    }
  }

  // As large as the cache allows, but small enough to give every thread several.
  void choose_block(Index threads) {
    for (int a = 0; a < 3; ++a) block[a] = std::max<Index>(cells[a], 1);
    auto size = [&] {
      return 1.0 * held(0, block[0]) * held(1, block[1]) *
             (1.0 * held(2, block[2]) * in + vectors.lanes);
    };
    auto rows = [&] { return block[0] * block[1] * block[2] * window * tile; };
    auto are_few = [&] { return threads > 1 && blocks() * g.kernels * g.groups < 4 * threads; };
    while (size() > kBuffer || rows() > 4096 || (are_few() && rows() > 192)) {
      // An axis is not cut to less than the filter's span, which each block copies again. The last
      // is cut last, since it is copied in one piece.
      double lengths[3];
      for (int a = 0; a < 3; ++a) {
        const bool can_cut = block[a] > 1 && extent(a, block[a]) >= 2 * span[a] - 1;
        lengths[a] = can_cut * block[a] * (a == 2 ? 1.0 / 16 : 1);
      }
      const int a = std::max_element(lengths, lengths + 3) - lengths;
      if (lengths[a] == 0) break;
      block[a] = divide_up(block[a], 2);
    }
    require(size() <= kMaxBuffer, "The dilated filter must cover under 2^28 numbers",
            {span[0], span[1], span[2], in});
    const Index wanted = std::min<Index>(divide_up(384, rows()), kBuffer / size());
    block_examples = std::max<Index>(std::min(wanted, g.examples), 1);
    while (block_examples > 1 && are_few()) block_examples = divide_up(block_examples, 2);
    // A vector's room follows each line, so that no store there needs a mask.
    Index step = in;
    for (int a = 2; a >= 0; --a)
      buffer.axis[a] = step, step = step * held(a, block[a]) + (a == 2) * vectors.lanes;
    buffer.example = step, buffer_size = step * block_examples;
  }
};

// The sweep of a pass. A signal is stood upright where it then gains from Winograd's transform.
inline Sweep sweep_of(Geometry g, Lines lines, Result result, Vectors vectors, Index threads) {
  const bool is_signal = g.input[1] == 1 && g.output[1] == 1 && g.filter[1] == 1;
  const bool has_transform = (g.filter[2] == 3 || g.filter[2] == 5) && g.stride[2] == 1 &&
                             g.dilation[2] == 1 && g.pool[2] <= 2;
  if (is_signal && has_transform && std::min(g.in, g.out) >= 32) {
    std::swap(lines[1], lines[2]);
    for (Triple* each : {&g.input, &g.output, &g.filter, &g.stride, &g.dilation, &g.pad, &g.pool,
                         &g.x.axis, &g.y.axis})
      std::swap((*each)[1], (*each)[2]);
    // The last axis now has one position, and its step only tells whether kernels interleave.
    g.x.axis[2] = g.x.axis[1], g.y.axis[2] = g.y.axis[1];
  }
  return Sweep(g, lines, result, vectors, threads);
}

inline Line forward_line(const Geometry& g, int a) {
  Line line{g.output[a], 0, 1, g.input[a], g.stride[a], {}};
  for (Index f = 0; f < g.filter[a]; ++f) line.taps.push_back({f * g.dilation[a] - g.pad[a], f});
  return line;
}

// For the inputs at `phase + j * stride`: the outputs that read them, and through which taps.
inline Line backward_line(const Geometry& g, int a, Index phase) {
  Line line{divide_up(g.input[a] - phase, g.stride[a]), phase, g.stride[a], g.output[a], 1, {}};
  for (Index f = g.filter[a] - 1; f >= 0; --f) {
    const Index reach = phase + g.pad[a] - f * g.dilation[a];
    if (reach % g.stride[a] == 0) line.taps.push_back({reach / g.stride[a], f});
  }
  return line;
}

}  // namespace bayesconv
