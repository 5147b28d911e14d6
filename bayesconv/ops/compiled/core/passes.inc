// One block's share of each pass. `instructions.h` includes this once for each instruction set, in
// a namespace that has `kLanes`, `kPanel`, the macro `TARGET` and a few primitives.

#include "vectors.inc"
// These need the vectors.
#include "channels.inc"
#include "depthwise.inc"
#include "normal.inc"
#include "pointwise.inc"
#include "windows.inc"
#include "winograd.inc"
// And this one the transforms.
#include "tiles.inc"

// Packs the matrix of a sweep that `is_in_order`, a vector at a time.
template <int D>
TARGET void pack_in_order(const Sweep& s, const float* matrix, float* packed) {
  const Index steps = s.steps.size(), row = s.in_step;
  Vector entry_of_lane;
  for (int i = 0; i < kLanes; ++i) entry_of_lane[i] = i % D;
  for (Index start = 0; start < s.width; start += kPanel * kLanes)
    for (Index step = 0, end = start + s.panel_width(start); step < steps; ++step)
      for (Index lane = start; lane < end; lane += kLanes, packed += kLanes) {
        Vector mixed{};
#pragma GCC unroll 8
        for (int entry = 0; entry < D; ++entry) {
          const Vector some = repeat<kLanes / D>(matrix + (step * D + entry) * row + lane / D);
          mixed = entry_of_lane == float(entry) ? pick<1, D, 0>(some, some, kEachLane) : mixed;
        }
        put(packed, mixed);
      }
}

// Copies `count` floats. It may store a vector too far.
TARGET __attribute__((always_inline)) inline void move(const float* from, Index count, float* to) {
  if (count < kLanes) return put(to, load_some(from, count));
  // The last vector overlaps the one before it, since a masked load can be slow.
  for (Index i = 0; i < count; i += kLanes) {
    const Index own = std::min(i, count - kLanes);
    put(to + own, at(from + own));
  }
}

// Copies what a block reads into the buffer, with zeros where that is outside the source. Each
// store may run a vector too far, which the next one mends.
TARGET inline void load(const Sweep& s, const Block& b, const float* source, float* buffer) {
  const Triple start{s.source_start(b, 0), s.source_start(b, 1), s.source_start(b, 2)};
  const Index in = s.in, step = s.source.axis[2];
  const Index length = s.extent(2, b.cells[2]), left = std::clamp<Index>(-start[2], 0, length);
  const Index right = std::clamp(s.lines[2].size - start[2], left, length);
  source += b.kernel * s.source.kernel + b.example * s.source.example + b.group * in;
  for (Index e = 0; e < b.examples; ++e)
    for (Index d = 0; d < s.extent(0, b.cells[0]); ++d)
      for (Index h = 0; h < s.extent(1, b.cells[1]); ++h) {
        float* to = buffer + e * s.buffer.example + place_in(s.buffer, {d, h, 0});
        const Triple at{start[0] + d, start[1] + h, start[2] + left};
        const bool is_inside = 0 <= at[0] && at[0] < s.lines[0].size && 0 <= at[1] &&
                               at[1] < s.lines[1].size && left < right;
        clear(to, (is_inside ? left : length) * in);
        if (!is_inside) continue;
        const float* line = source + e * s.source.example + place_in(s.source, at);
        if (step == in) {
          move(line, (right - left) * in, to + left * in);
        } else {
          for (Index w = left; w < right; ++w) move(line + (w - left) * step, in, to + w * in);
        }
        clear(to + right * in, (length - right) * in);
      }
}

inline void prefetch_share(Stretch& ahead, Index share) {
  share = std::min(share, ahead.count);
  prefetch(ahead.start, 0, share);
  ahead.start += share, ahead.count -= share;
}

// Pools the sums of some cells and gives them their ending, for up to `count` columns from `column`
// on. The ending's factors and biases are those of a row's columns.
template <bool IsPooled>
TARGET void finish(const Sweep& s, const Cell* cell, const Cell* end, const float* sums,
                   Index column, Index count, Ending ending, float* target) {
  const Index row_size = s.row_size(), cell_size = s.window * row_size;
  const Affine affine = Affine::of(ending, column);
  for (sums += column; cell != end; ++cell, sums += cell_size) {
    Vector sum = IsPooled ? affine.sign * at(sums) : at(sums);
    for (Index member = row_size; IsPooled && member < cell_size; member += row_size)
      sum = larger(sum, affine.sign * at(sums + member));
    if (const Index own = std::min(count, cell->columns - column); own > 0)
      store_ended(sum * affine.factor + affine.bias, ending, cell->target, own, target);
  }
}

// Makes one block of outputs. `packed` is followed by a row's biases and factors, which stand for
// those of the `ending`. `spare` holds a chunk's sums.
template <int D>
TARGET void forward(const Sweep& s, const Rows& rows, const float* buffer, const float* packed,
                    Ending ending, float* spare, float* target, Stretch ahead) {
  const Index total = rows.cells.size(), chunk = s.chunk(), steps = s.steps.size();
  const Index row_size = s.row_size(), calls = divide_up(s.width, s.whole_panel());
  const Index share = divide_up(ahead.count, calls * divide_up(total, chunk));
  const Index cells_each = divide_up(chunk, calls);
  const Index along = s.lines[2].spacing * s.target.axis[2];
  // The columns of a row, and how many of them lie side by side in the target.
  const Index columns = s.together * s.out, piece = along == s.out ? columns : s.out;
  const float* const addend = ending.addend;
  ending.bias = packed + s.width * steps, ending.factor = ending.bias + row_size;
  for (Index first = 0; first < total; first += chunk) {
    const Index count = std::min(chunk, total - first);
    const Cell *cells = &rows.cells[first], *end = cells + count, *next = cells;
    for (Index start = 0; start < s.width; start += kPanel * kLanes) {
      // Meanwhile, a share of the next block's source and of this chunk's target.
      prefetch_share(ahead, share);
      for (const Cell* last = next + std::min(cells_each, end - next); next != last; ++next)
        prefetch(target, next->target, piece);
      products<D>(s.panel_width(start), buffer, &rows.sources[first * s.window], count * s.window,
                  s.steps, packed + start * steps, spare + start / D, row_size);
    }
    for (Index start = 0, place = 0; start < columns; start += piece, place += along)
      for (Index lane = 0; lane < piece; lane += kLanes) {
        // As in `move`, the last vector overlaps the one before it.
        const Index own = std::min(lane, std::max<Index>(piece - kLanes, 0));
        ending.addend = moved(addend, place + own);
        (s.window > 1 ? finish<true> : finish<false>)(s, cells, end, spare, start + own,
                                                      piece - own, ending, target + place + own);
      }
  }
}

// Where a cell's gradient can be read as whole vectors: in place, or else copied to
// `room`.
template <int D>
TARGET inline const float* as_row(const Sweep& s, const float* from, Index filled, float* room) {
  const Index out = s.out, spacing = s.target.axis[2];
  const bool is_dense = s.together == 1 || spacing == out;
  if (is_dense && filled * D == s.width) return from;
  for (Index i = filled / kLanes * kLanes; i < s.width / D; i += kLanes) put(room + i, Vector{});
  if (is_dense) copy(room, from, filled);
  for (Index i = 0; !is_dense && i < filled; i += out)
    copy(room + i, from, out), from += spacing * (i + out < filled);
  return room;
}

// Adds a block's share to the filter's gradient, whose `sums` are a matrix of `height` steps.
// `spare` holds a panel of `kChunk` rows, and then those rows' columns.
template <int D>
TARGET void filter_gradient(const Sweep& s, const Rows& rows, const float* buffer,
                            const float* gradient, Index height, float* spare, float* sums,
                            Stretch ahead) {
  const Index total = rows.cells.size(), width = s.width, row_size = s.row_size();
  const Index calls = divide_up(width, kPanel * kLanes) * divide_up(s.steps.size(), kAtOnce);
  const Index share = divide_up(ahead.count, calls * divide_up(total, kChunk));
  const Index rows_each = divide_up(kChunk, calls);
  const bool is_dense = s.together == 1 || s.target.axis[2] == s.out;
  for (Index first = 0; first < total; first += kChunk) {
    Index next = first + kChunk;
    // A share of the next chunk's gradient and of the next block's source.
    auto fetch = [&] {
      for (const Index end = std::min({next + rows_each, first + 2 * kChunk, total}); next < end;
           ++next)
        prefetch(gradient, rows.cells[next].target, is_dense ? rows.cells[next].columns : 1);
      prefetch_share(ahead, share);
    };
    const Index count = std::min(kChunk, total - first);
    const float* lines[kChunk];
    float* room = spare + kChunk * kPanel * kLanes;
    for (Index row = 0; row < count; ++row, room += row_size) {
      const Cell cell = rows.cells[first + row];
      lines[row] = as_row<D>(s, gradient + cell.target, cell.columns, room);
    }
    for (Index start = 0; start < width; start += kPanel * kLanes) {
      const Index own = s.panel_width(start);
      for (Index row = 0; row < count; ++row)
        for (Index lane = 0; lane < own; lane += kLanes) {
          const Vector some = repeat<kLanes / D>(lines[row] + (start + lane) / D);
          put(spare + row * own + lane, pick<1, D, 0>(some, some, kEachLane));
        }
      add_products<D>(own, buffer, s.steps, &rows.sources[first], count, spare,
                      sums + start * height, fetch);
    }
  }
}

template <int D = std::min(kMaxDepth, kLanes)>
Routines routines(const Sweep& s) {
  if constexpr (D > 1)
    if (s.depth < D) return routines<D / 2>(s);
  return {pack_in_order<D>, load, forward<D>, filter_gradient<D>};
}

constexpr InstructionSet kSet{{kLanes, kPanel},
                              routines<>,
                              tile_sums,
                              tile_products,
                              pointwise_forward<>,
                              depthwise_forward,
                              depthwise_filter_gradient,
                              window_run,
                              channel_pass,
                              normal_numbers,
                              scaled};
