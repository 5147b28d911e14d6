// One block's share of each pass. `instructions.h` includes this once for each instruction set, in
// a namespace that has `kLanes`, `kPanel`, the macro `TARGET` and a few primitives.

#include "vectors.inc"
// These need the vectors.
#include "depthwise.inc"
#include "normal.inc"
#include "pointwise.inc"
#include "winograd.inc"

// Packs the matrix of a sweep that `is_in_order`, a vector at a time.
template <int D>
TARGET void pack_in_order(const Sweep& s, const float* matrix, float* packed) {
  const Index steps = s.height(), row = s.in_step;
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

// Copies `count` floats at `offset` of one line, or turns those of six into points, which go
// `apart`. A null line holds zeros.
template <int Points>
TARGET __attribute__((always_inline)) inline void move(const float* const (&lines)[Points],
                                                       Index offset, Index count, float* to,
                                                       Index apart) {
  for (Index i = 0; i < count; i += kLanes) {
    Vector x[Points];
#pragma GCC unroll 6
    for (int p = 0; p < Points; ++p)
      x[p] = !lines[p]         ? Vector{}
             : count >= kLanes ? at(lines[p] + offset + std::min(i, count - kLanes))
                               : Vector(load_some(lines[p] + offset, count));
    if constexpr (Points > 1) to_points(x);
    // The last vector overlaps the one before it, since a masked store can be slow.
#pragma GCC unroll 6
    for (int p = 0; p < Points; ++p)
      put(to + p * apart + std::min(i, std::max<Index>(count - kLanes, 0)), x[p]);
  }
}

// Copies what a block reads into the buffer, with zeros where that is outside the source. Each
// store may run a vector too far, which the next one mends.
template <int Points>
TARGET void load(const Sweep& s, const Block& b, const float* source, float* buffer) {
  const Triple start{s.source_start(b, 0), s.source_start(b, 1), s.source_start(b, 2)};
  const Index in = s.in, step = s.source.axis[2], apart = s.buffer.axis[1];
  const Index length = s.extent(2, b.cells[2]), left = std::clamp<Index>(-start[2], 0, length);
  const Index right = std::clamp(s.lines[2].size - start[2], left, length);
  source += b.kernel * s.source.kernel + b.example * s.source.example + b.group * in;
  for (Index e = 0; e < b.examples; ++e)
    for (Index d = 0; d < s.extent(0, b.cells[0]); ++d)
      for (Index h = 0; h < s.held(1, b.cells[1]) / Points; ++h) {
        float* to = buffer + e * s.buffer.example + Sweep::place(s.buffer, {d, h * Points, 0});
        const float* lines[Points];
        for (int p = 0; p < Points; ++p) {
          const Triple at{start[0] + d, start[1] + h * s.tile + p, start[2] + left};
          const bool is_inside = 0 <= at[0] && at[0] < s.lines[0].size && 0 <= at[1] &&
                                 at[1] < s.lines[1].size && left < right;
          lines[p] =
              is_inside ? source + e * s.source.example + Sweep::place(s.source, at) : nullptr;
          clear(to + p * apart, left * in);
        }
        if (step == in) {
          move(lines, 0, (right - left) * in, to + left * in, apart);
        } else {
          for (Index w = left; w < right; ++w)
            move(lines, (w - left) * step, in, to + w * in, apart);
        }
        for (int p = 0; p < Points; ++p) clear(to + p * apart + right * in, (length - right) * in);
      }
}

inline void prefetch_share(Stretch& ahead, Index share) {
  share = std::min(share, ahead.count);
  prefetch(ahead.start, 0, share);
  ahead.start += share, ahead.count -= share;
}

// Up to one vector's columns of some cells, from their sums to their outputs.
struct Strip {
  const Cell *cell, *end;
  // The factors follow the biases, a row later. `addend` may be null.
  const float *sums, *bias, *addend;
  Index column, count;
  Range range;
  float* target;
};

// Pools the sums and gives them their `Ending`. `Pool` serves the lines of a tile.
template <int Tile, int Pool, bool IsPooled>
TARGET void finish(const Sweep& s, Strip strip, Index apart) {
  const Index row_size = s.row_size(), cell_size = s.window * row_size;
  const Index down = s.lines[1].spacing * s.target.axis[1];
  const Vector bias = at(strip.bias), factor = at(strip.bias + row_size);
  for (; strip.cell != strip.end; ++strip.cell, strip.sums += cell_size) {
    const Cell cell = *strip.cell;
    Vector y[Tile], other[Tile];
    from_points(strip.sums, apart, y);
#pragma GCC unroll 4
    for (int j = 0; j < Tile; ++j) y[j] *= factor;
    for (Index member = row_size; IsPooled && member < cell_size; member += row_size) {
      from_points(strip.sums + member, apart, other);
#pragma GCC unroll 4
      for (int j = 0; j < Tile; ++j) y[j] = larger(y[j], other[j] * factor);
    }
    const Index count = std::min(strip.count, cell.columns - strip.column);
    float* to = strip.target + cell.target;
#pragma GCC unroll 4
    for (int j = 0; j < Tile / Pool; ++j, to += down) {
      if (j > 0 && j >= cell.lines) break;
      Vector sum = (Pool > 1 ? larger(y[j * Pool], y[j * Pool + Pool - 1]) : y[j]) + bias;
      const float* addend =
          !IsPooled && strip.addend ? strip.addend + (to - strip.target) : nullptr;
      if (__builtin_expect(count >= kLanes, true)) {
        put(to, clipped(addend ? sum + at(addend) : sum, strip.range));
      } else if (count > 0) {
        if (addend) sum += Vector(load_some(addend, count));
        store_some(to, clipped(sum, strip.range), count);
      }
    }
  }
}

template <int Tile = 4>
auto finish_for(const Sweep& s) {
  if constexpr (Tile > 1) {
    if (s.tile < Tile) return finish_for<Tile / 2>(s);
    if (s.g.pool[1] > 1) return finish<Tile, 2, true>;
  }
  return s.window > 1 ? finish<Tile, 1, true> : finish<Tile, 1, false>;
}

// Makes one block of outputs. `packed` is followed by a row's biases and factors. `addend` is null,
// or lies as `target` does. `spare` holds a chunk's sums.
template <int D>
TARGET void forward(const Sweep& s, const Rows& rows, const float* buffer, const float* packed,
                    const float* addend, Range range, float* spare, float* target, Stretch ahead) {
  const Index total = rows.cells.size(), chunk = s.chunk(), steps = s.steps.size();
  const Index row_size = s.row_size(), apart = chunk * s.window * row_size;
  const Index calls = s.points * divide_up(s.width, s.whole_panel());
  const Index share = divide_up(ahead.count, calls * divide_up(total, chunk));
  const Index cells_each = divide_up(chunk, calls);
  const Index along = s.lines[2].spacing * s.target.axis[2];
  const Index down = s.lines[1].spacing * s.target.axis[1];
  // The columns of a row, and how many of them lie side by side in the target.
  const Index columns = s.together * s.out, piece = along == s.out ? columns : s.out;
  const float* bias = packed + s.points * s.width * steps;
  for (Index first = 0; first < total; first += chunk) {
    const Index count = std::min(chunk, total - first);
    const Cell *cells = &rows.cells[first], *end = cells + count, *next = cells;
    for (Index point = 0; point < s.points; ++point)
      for (Index start = 0; start < s.width; start += kPanel * kLanes) {
        // Meanwhile, a share of the next block's source and of this chunk's target.
        prefetch_share(ahead, share);
        for (const Cell* last = next + std::min(cells_each, end - next); next != last; ++next)
          for (Index j = 0; j < next->lines; ++j) prefetch(target, next->target + j * down, piece);
        products<D>(s.panel_width(start), buffer + point * s.buffer.axis[1],
                    &rows.sources[first * s.window], count * s.window, s.steps,
                    packed + (point * s.width + start) * steps, spare + point * apart + start / D,
                    row_size);
      }
    for (Index start = 0, place = 0; start < columns; start += piece, place += along)
      for (Index lane = 0; lane < piece; lane += kLanes) {
        // As in `move`, the last vector overlaps the one before it.
        const Index own = std::min(lane, std::max<Index>(piece - kLanes, 0)), column = start + own;
        finish_for(s)(
            s,
            {cells, end, spare + column, bias + column, addend ? addend + place + own : nullptr,
             column, piece - own, range, target + place + own},
            apart);
      }
  }
}

// Where a line of a cell's gradient can be read as whole vectors: in place, or else copied to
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

// The same product the other way round: a patch's steps are the rows, and the block's rows are
// summed over. `sums` has a matrix of `height` steps for each point. `spare` holds a panel of
// `kChunk` rows for each point, and then those rows' lines.
template <int D, int Tile>
TARGET void filter_gradient(const Sweep& s, const Rows& rows, const float* buffer,
                            const float* gradient, Index height, float* spare, float* sums,
                            Stretch ahead) {
  constexpr Index kPanelSize = kChunk * kPanel * kLanes;
  const Index total = rows.cells.size(), steps = s.steps.size(), width = s.width;
  const Index down = s.target.axis[1], row_size = s.row_size();
  const Index calls = s.points * divide_up(width, kPanel * kLanes) * divide_up(steps, kAtOnce);
  const Index share = divide_up(ahead.count, calls * divide_up(total, kChunk));
  const Index rows_each = divide_up(kChunk, calls);
  const bool is_dense = s.together == 1 || s.target.axis[2] == s.out;
  for (Index first = 0; first < total; first += kChunk) {
    Index next = first + kChunk;
    const Index count = std::min(kChunk, total - first);
    const float* lines[kChunk][Tile];
    float* room = spare + s.points * kPanelSize;
    for (Index row = 0; row < count; ++row)
      for (int j = 0; j < Tile; ++j, room += row_size) {
        const Cell cell = rows.cells[first + row];
        const bool exists = j < cell.lines;
        lines[row][j] =
            as_row<D>(s, gradient + cell.target + exists * j * down, exists * cell.columns, room);
      }
    for (Index start = 0; start < width; start += kPanel * kLanes) {
      const Index own = s.panel_width(start);
      for (Index row = 0; row < count; ++row)
        for (Index lane = 0; lane < own; lane += kLanes) {
          Vector y[Tile];
#pragma GCC unroll 4
          for (int j = 0; j < Tile; ++j) {
            const Vector some = repeat<kLanes / D>(lines[row][j] + (start + lane) / D);
            y[j] = pick<1, D, 0>(some, some, kEachLane);
          }
          transposed_points(y, spare + row * own + lane, kPanelSize);
        }
      for (Index point = 0; point < s.points; ++point)
        for (Index step = 0; step < steps; step += kAtOnce) {
          std::int32_t some[kAtOnce];
          for (Index r = 0; r < kAtOnce; ++r) some[r] = s.steps[std::min(step + r, steps - 1)];
          // Meanwhile, a share of the next chunk's gradient and of the next block's source.
          for (const Index end = std::min({next + rows_each, first + 2 * kChunk, total});
               next < end; ++next)
            for (int j = 0; j < Tile; ++j)
              prefetch(gradient, rows.cells[next].target + j * down,
                       is_dense ? rows.cells[next].columns : 1);
          prefetch_share(ahead, share);
          add_products<D>(own, buffer + point * s.buffer.axis[1], some, &rows.sources[first], count,
                          spare + point * kPanelSize,
                          sums + (point * width + start) * height + step * own);
        }
    }
  }
}

template <int D = std::min(kMaxDepth, kLanes)>
Routines routines(const Sweep& s) {
  if constexpr (D > 1)
    if (s.depth < D) return routines<D / 2>(s);
  if (s.tile == 1)
    return {pack_in_order<D>, load<1>, forward<D>, filter_gradient<D, 1>, nullptr, nullptr};
  const bool is_long = s.tile == 4;
  return {pack_in_order<D>,
          load<kPoints>,
          forward<D>,
          is_long ? filter_gradient<D, 4> : filter_gradient<D, 2>,
          is_long ? transform_weights<3> : transform_weights<5>,
          is_long ? transposed_weights<3> : transposed_weights<5>};
}

constexpr InstructionSet kSet{
    {kLanes, kPanel}, routines<>, pointwise_forward<>, depthwise_forward, depthwise_filter_gradient,
    normal_numbers,   scaled};
