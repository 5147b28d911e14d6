// Casts a convolution as a matrix product that needs no copy of the patches.
//
// A *block* of the source is copied, with its padding, into a buffer that fits the cache. A *row*
// of the product is then a place in that buffer, and a table gives the offsets of its patch. The
// *columns* are the output channels. A product is quickest with a whole *panel* of vectors for each
// number that it loads, and two things fill one where the channels are few. A row can make several
// neighbouring outputs `together`, from a wider patch. And a *step* can take `depth` neighbouring
// entries of the patch, each in a lane of its own, whose sums are joined at the end.

#pragma once

#include "geometry.h"

namespace bayesconv {

// The floats of a block's buffer, if they can be so few, and the most that are allowed.
constexpr Index kBuffer = 1 << 16, kMaxBuffer = 1 << 28;

// The rows that are multiplied at once, and the most entries in a step.
constexpr int kAtOnce = 6, kMaxDepth = 8;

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

// Where a cell's `columns` go, from the start of its block.
struct Cell {
  Index target, columns;
};

// A block's cells, and where each of their rows reads in the buffer. A few idle rows follow.
struct Rows {
  std::vector<Cell> cells;
  std::vector<std::int32_t> sources;
};

enum class Result { kOutput, kInputGradient, kFilterGradient };

// One pass of the filter over a source. The forward pass and the filter's gradient are one each;
// the input's gradient takes one for each phase of the strides.
struct Direction {
  Geometry g;
  Lines lines;
  Layout source, target;
  // The channels that it reads and makes, and how far apart they lie in the kernel.
  Index in, out, in_step, out_step;

  Direction(const Geometry& geometry, const Lines& along, Result result)
      : g(geometry), lines(along) {
    source = g.x, target = g.y, in = g.in, out = g.out, in_step = g.groups * g.out, out_step = 1;
    if (result == Result::kInputGradient)
      std::swap(source, target), std::swap(in, out), std::swap(in_step, out_step);
  }

  // The outputs along an axis that the pooling's windows cover, with any padding of theirs.
  Index kept(int a) const { return g.pool[a] > 1 ? g.windows[a] * g.pool[a] : lines[a].count; }

  // Where a `matrix` begins in the kernel. Matrices count the groups of all the kernels.
  Index start_of(Index matrix) const {
    const Index rows = g.filter[0] * g.filter[1] * g.filter[2] * g.in;
    return (matrix / g.groups * rows * g.groups + matrix % g.groups) * g.out;
  }

  // Where a tap's weights begin, from there.
  Index place_of(Line::Tap d, Line::Tap h, Line::Tap w) const {
    const Index tap =
        (d.filter_index * g.filter[1] + h.filter_index) * g.filter[2] + w.filter_index;
    return tap * g.in * g.groups * g.out;
  }
};

class Sweep : public Direction {
 public:
  Vectors vectors;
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
      : Direction(geometry, along, result), vectors(given) {
    cell = g.pool, window = cell[0] * cell[1] * cell[2];
    choose_filling();
    cell[2] *= together;
    width = whole_vectors(together * out * depth, vectors.lanes);
    for (int a = 0; a < 3; ++a) {
      cells[a] = divide_up(kept(a), cell[a]);
      offsets_[a] = offsets(a, a == 2 ? together : 1);
      const std::vector<Index> own = offsets(a, 1);
      if (!own.empty()) lowest[a] = own.front(), span[a] = own.back() - own.front() + 1;
    }
    is_in_order = result != Result::kInputGradient && together == 1 && in % depth == 0 &&
                  width == out * depth;
    choose_block(threads);
    for (Index d : offsets_[0])
      for (Index h : offsets_[1])
        for (auto [first, count] : runs(offsets_[2]))
          add_steps(place_in(buffer, {d - lowest[0], h - lowest[1], first - lowest[2]}),
                    count * in);
  }

  Index source_start(const Block& b, int a) const {
    return (b.first[a] * cell[a] - g.pool_pad[a]) * lines[a].step + lowest[a];
  }

  // How much of the source so many cells read along an axis.
  Index extent(int a, Index count) const {
    return (count * cell[a] - 1) * lines[a].step + std::max<Index>(span[a], 1);
  }

  // Those of one group of one kernel.
  Index blocks() const {
    Index count = divide_up(g.examples, block_examples);
    for (int a = 0; a < 3; ++a) count *= divide_up(cells[a], block[a]);
    return count;
  }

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
           place_in(target, at);
  }

  // Along each axis, the first and the last of a block's outputs that exist, before pooling. With
  // the number of examples, that fixes its rows.
  std::array<Triple, 2> outputs_of(const Block& b) const {
    std::array<Triple, 2> ends;
    for (int a = 0; a < 3; ++a) {
      const Index before = b.first[a] * cell[a] - g.pool_pad[a];
      ends[0][a] = std::max<Index>(-before, 0);
      ends[1][a] = std::min(b.cells[a] * cell[a], lines[a].count - before) - 1;
    }
    return ends;
  }

  // In the padding of a pooling's window, the nearest output stands in.
  void list_rows(const Block& b, Rows& rows) const {
    rows.sources.clear(), rows.cells.clear();
    const auto [first, last] = outputs_of(b);
    std::array<std::vector<Index>, 3> read;
    for (int a = 0; a < 3; ++a)
      for (Index i = 0; i < b.cells[a] * cell[a]; ++i)
        read[a].push_back(std::clamp(i, first[a], last[a]) * lines[a].step * buffer.axis[a]);
    for (Index e = 0; e < b.examples; ++e)
      for (Index d = 0; d < b.cells[0]; ++d)
        for (Index h = 0; h < b.cells[1]; ++h)
          for (Index w = 0; w < b.cells[2]; ++w) {
            for (Index i = d * cell[0]; i < (d + 1) * cell[0]; ++i)
              for (Index j = h * cell[1]; j < (h + 1) * cell[1]; ++j)
                for (Index k = w * cell[2]; k < w * cell[2] + g.pool[2]; ++k)
                  rows.sources.push_back(e * buffer.example + read[0][i] + read[1][j] + read[2][k]);
            const Triple at{d * target_step(0), h * target_step(1), w * target_step(2)};
            rows.cells.push_back({e * target.example + place_in(target, at),
                                  std::min(together, last[2] + 1 - w * cell[2]) * out});
          }
    rows.sources.resize(rows.sources.size() + kAtOnce);
  }

  // A matrix is packed panel by panel, and each of those step by step. The last may be narrower.
  Index whole_panel() const { return vectors.per_panel * vectors.lanes; }
  Index panel_width(Index start) const { return std::min(whole_panel(), width - start); }

  // The floats that hold one row's columns, and a vector that may be read or written past them.
  Index row_size() const { return (divide_up(together * out, vectors.lanes) + 1) * vectors.lanes; }

  // The cells whose sums are made before any is stored. Few keep the sums in the first cache, and
  // many make better use of weights that do not fit there.
  Index chunk() const {
    const bool are_small = row_size() <= 48;
    const Index rows = are_small || Index(steps.size()) * width > 50000 ? 96 : 24;
    return divide_up(rows, kAtOnce * window) * kAtOnce;
  }

  // Calls `visit(place in the packed matrix, place in the kernel, count)` for runs of weights,
  // which lie `depth` apart in a matrix of `height` steps.
  template <typename Visit>
  void weights(Index matrix, Index height, Visit visit) const {
    const Index start = start_of(matrix);
    for (const Line::Tap& d : lines[0].taps)
      for (const Line::Tap& h : lines[1].taps)
        for (const Line::Tap& w : lines[2].taps)
          for (Index output = 0; output < together; ++output) {
            const Index plane = rank_of(0, d.offset) * offsets_[1].size() + rank_of(1, h.offset);
            const Index row =
                plane * offsets_[2].size() + rank_of(2, w.offset + output * lines[2].step);
            const Index tap = place_of(d, h, w);
            for (Index channel = 0, count; channel < out; channel += count) {
              const Index lane = (output * out + channel) * depth, within = lane % whole_panel();
              const Index panel = lane - within, own = panel_width(panel);
              count = std::min(out - channel, (own - within) / depth);
              for (Index c = 0; c < in; ++c) {
                const Slot slot = slots_[row * in + c];
                visit(panel * height + slot.step * own + within + slot.lane,
                      start + tap + c * in_step + channel * out_step, count);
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
  void add_steps(Index start, Index entries) {
    for (Index entry = 0; entry < entries;) {
      const Index first = std::min(entry, entries - depth);
      for (; entry < first + depth; ++entry)
        slots_.push_back({std::int32_t(steps.size()), std::int32_t(entry - first)});
      steps.push_back(start + first);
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

  // The `together` and `depth` that should take the fewest cycles.
  void choose_filling() {
    double least = -1;
    const double lines_of_patch = lines[0].taps.size() * lines[1].taps.size();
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
      return 1.0 * extent(0, block[0]) * extent(1, block[1]) *
             (1.0 * extent(2, block[2]) * in + vectors.lanes);
    };
    auto rows = [&] { return block[0] * block[1] * block[2] * window; };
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
      buffer.axis[a] = step, step = step * extent(a, block[a]) + (a == 2) * vectors.lanes;
    buffer.example = step, buffer_size = step * block_examples;
  }
};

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
