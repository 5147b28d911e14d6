// All the work on vectors. `convolution.h` includes this once for each instruction set, in a
// namespace that has `kLanes`, `kPanel`, the macro `TARGET` and a few primitives.

typedef float Vector __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

TARGET inline Vector& at(float* place) { return *reinterpret_cast<Vector*>(place); }
TARGET inline const Vector& at(const float* place) {
  return *reinterpret_cast<const Vector*>(place);
}

// `memcpy` for a few floats, where its call would cost more than its work.
TARGET inline void copy(float* to, const float* from, Index count) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) at(to + i) = at(from + i);
  if (i < count) store_some(to + i, load_some(from + i, count - i), count - i);
}

TARGET inline void clear(float* to, Index count) {
  static const float kZeros[4 * kLanes] = {};
  count <= 4 * kLanes ? copy(to, kZeros, count) : void(std::fill_n(to, count, 0.f));
}

// `N` floats, over and over.
template <int N>
TARGET inline Vector repeat(const float* from) {
  if constexpr (N == kLanes) {
    return at(from);
  } else if constexpr (N == 1) {
    return *from - Vector{};
  } else if constexpr (N == 2) {
    typedef std::int64_t Pairs __attribute__((vector_size(4 * kLanes)));
    std::int64_t pair;
    std::memcpy(&pair, from, sizeof pair);
    return Vector(pair + Pairs{});
  } else {
    return repeat_wide<N>(from);
  }
}

// Lane `i` of the result is lane `i * Times / Over + Plus` of `a` followed by `b`.
template <int Times, int Over, int Plus, int... I>
TARGET inline Vector pick(Vector a, Vector b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (I * Times / Over + Plus)...);
#else
  typedef int Lanes __attribute__((vector_size(4 * kLanes)));
  return __builtin_shuffle(a, b, Lanes{(I * Times / Over + Plus)...});
#endif
}
constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();

// Adds up each `D` neighbouring lanes of `V` vectors, which leaves fewer vectors.
template <int V, int D>
TARGET inline void join(Vector* sums) {
  if constexpr (D > 1) {
#pragma GCC unroll 4
    for (int v = 0; v < V; v += 2) {
      const Vector a = sums[v], b = sums[std::min(v + 1, V - 1)];
      sums[v / 2] = pick<2, 1, 0>(a, b, kEachLane) + pick<2, 1, 1>(a, b, kEachLane);
    }
    join<(V + 1) / 2, D / 2>(sums);
  }
}

// Sums `rows[r][offsets[k]] * panel[k]` over the steps `k`, with all the sums in registers.
template <int V, int D>
TARGET __attribute__((always_inline)) inline void multiply(const float* base,
                                                           const std::int32_t* rows,
                                                           const std::int32_t* offsets, Index count,
                                                           const float* panel,
                                                           Vector (&sums)[kAtOnce][V]) {
  const float* starts[kAtOnce];
#pragma GCC unroll 6
  for (int r = 0; r < kAtOnce; ++r) {
    starts[r] = base + rows[r];
    // Or else the compiler adds the base anew in every step.
    asm("" : "+r"(starts[r]));
#pragma GCC unroll 4
    for (int v = 0; v < V; ++v) sums[r][v] = Vector{};
  }
  for (const std::int32_t* end = offsets + count; offsets != end; ++offsets, panel += V * kLanes) {
    const Index offset = *offsets;
#pragma GCC unroll 6
    for (int r = 0; r < kAtOnce; ++r) {
      const Vector entries = repeat<D>(starts[r] + offset);
#pragma GCC unroll 4
      for (int v = 0; v < V; ++v) sums[r][v] += entries * at(panel + v * kLanes);
    }
  }
}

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
        at(packed) = mixed;
      }
}

// Copies what a block reads into the buffer, with zeros where that is outside the source.
TARGET void load(const Sweep& s, const Block& b, const float* source, float* buffer) {
  Triple start, extent;
  for (int a = 0; a < 3; ++a) {
    start[a] = s.source_start(b, a);
    extent[a] = s.extent(a, b.cells[a]);
  }
  const Index in = s.in, step = s.source.axis[2], left = std::clamp<Index>(-start[2], 0, extent[2]);
  const Index right = std::clamp(s.lines[2].size - start[2], left, extent[2]);
  for (Index e = 0; e < b.examples; ++e)
    for (Index d = 0; d < extent[0]; ++d)
      for (Index h = 0; h < extent[1]; ++h) {
        float* line = buffer + e * s.buffer.example + Sweep::place(s.buffer, {d, h, 0});
        const Triple at{start[0] + d, start[1] + h, start[2] + left};
        if (at[0] < 0 || at[0] >= s.lines[0].size || at[1] < 0 || at[1] >= s.lines[1].size ||
            left == right) {
          clear(line, extent[2] * in);
          continue;
        }
        const float* from = source + b.kernel * s.source.kernel +
                            (b.example + e) * s.source.example + b.group * in +
                            Sweep::place(s.source, at);
        clear(line, left * in);
        clear(line + right * in, (extent[2] - right) * in);
        if (step == in) {
          copy(line + left * in, from, (right - left) * in);
        } else {
          for (Index w = left; w < right; ++w) copy(line + w * in, from + (w - left) * step, in);
        }
      }
}

// Asks for the cache lines of some floats, so that they arrive while other work goes on.
inline void prefetch(const float* from, Index count) {
  for (Index i = 0; i < count; i += 16) __builtin_prefetch(from + i, 0, 2);
}

inline void prefetch_share(Stretch& ahead, Index share) {
  share = std::min(share, ahead.count);
  prefetch(ahead.start, share);
  ahead.start += share, ahead.count -= share;
}

// Stores `count` floats of `sum`, no lower than `floor`, or with `is_later` than what is there. A
// NaN among them is kept.
TARGET inline void store(float* to, Vector sum, Index count, Vector floor, bool is_later) {
  if (count >= kLanes) {
    if (is_later) floor = at(to);
    at(to) = floor > sum ? floor : sum;
  } else if (count > 0) {
    if (is_later) floor = load_some(to, count);
    store_some(to, floor > sum ? floor : sum, count);
  }
}

// One panel's columns of some rows of a block.
struct Part {
  const Row* rows;
  const std::int32_t* sources;
  Index count, start;
  const float *buffer, *packed;
  float floor, *target;
  Index share;
};

template <int D, int V = kPanel>
TARGET void forward_part(const Sweep& s, const Part part, Stretch& ahead) {
  if constexpr (V > 1)
    if (s.panel_width(part.start) < V * kLanes) return forward_part<D, V - 1>(s, part, ahead);
  const Index steps = s.steps.size(), column = part.start / D;
  const float *panel = part.packed + part.start * steps,
              *bias = part.packed + s.width * steps + column;
  const std::int32_t* offsets = s.steps.data();
  for (Index first = 0; first < part.count; first += kAtOnce) {
    prefetch_share(ahead, part.share);
    Vector sums[kAtOnce][V];
    multiply<V, D>(part.buffer, part.sources + first, offsets, steps, panel, sums);
    const Vector floor = part.floor - Vector{};
#pragma GCC unroll 6
    for (int r = 0; r < kAtOnce; ++r) {
      const Row row = part.rows[first + r];
      const Index count = std::min<Index>(row.columns - column, V * kLanes / D);
      join<V, D>(sums[r]);
#pragma GCC unroll 4
      for (int v = 0; v < (V + D - 1) / D; ++v) {
        const Index lane = column + v * kLanes;
        __builtin_prefetch(part.target + part.rows[first + r + kAhead].target + lane * (count > 0),
                           1, 2);
        if (count > v * kLanes)
          store(part.target + row.target + lane, sums[r][v] + at(bias + v * kLanes),
                count - v * kLanes, floor, row.is_later);
      }
    }
  }
}

// Makes one block of outputs. `packed` is followed by a row's biases. `spare` holds a chunk's rows.
template <int D>
TARGET void forward(const Sweep& s, const Rows& rows, const float* buffer, const float* packed,
                    bool relu, float* spare, float* target, Stretch ahead) {
  const Index total = rows.count, out = s.out, spacing = s.lines[2].spacing * s.target.axis[2];
  const Index share =
      divide_up(ahead.count, divide_up(total, kAtOnce) * divide_up(s.width, s.whole_panel()));
  const float floor = relu ? 0 : -std::numeric_limits<float>::infinity();
  // Where a row's outputs lie apart, they go through `spare`.
  const bool is_dense = s.together == 1 || spacing == out;
  Row spared[kChunk + kAhead];
  for (Index r = 0; !is_dense && r < kChunk + kAhead; ++r)
    spared[r] = {r % kChunk * s.row_size(), std::int32_t(s.together * out), false};
  for (Index first = 0; first < total; first += kChunk) {
    const Index count = std::min(kChunk, total - first);
    for (Index start = 0; start < s.width; start += kPanel * kLanes)
      forward_part<D>(s,
                      {is_dense ? &rows.each[first] : spared, &rows.sources[first], count, start,
                       buffer, packed, floor, is_dense ? target : spare, share},
                      ahead);
    for (Index r = 0; !is_dense && r < count; ++r) {
      const Row row = rows.each[first + r];
      for (Index from = 0, to = row.target; from < row.columns; from += out, to += spacing)
        copy(target + to, spare + spared[r].target + from, out);
    }
  }
}

template <int D, int V = kPanel>
TARGET void add_products(Index width, const float* buffer, const std::int32_t* steps,
                         const std::int32_t* sources, Index count, const float* panel,
                         float* totals) {
  if constexpr (V > 1)
    if (width < V * kLanes)
      return add_products<D, V - 1>(width, buffer, steps, sources, count, panel, totals);
  Vector sums[kAtOnce][V];
  multiply<V, D>(buffer, steps, sources, count, panel, sums);
#pragma GCC unroll 6
  for (int r = 0; r < kAtOnce; ++r)
#pragma GCC unroll 4
    for (int v = 0; v < V; ++v) at(totals + (r * V + v) * kLanes) += sums[r][v];
}

// The same product the other way round: a patch's steps are the rows, and the block's rows are
// summed over. `sums` is packed with `height` steps. `spare` holds a panel and `kChunk` rows.
template <int D>
TARGET void filter_gradient(const Sweep& s, const Rows& rows, const float* buffer,
                            const float* gradient, Index height, float* spare, float* sums,
                            Stretch ahead) {
  const Index total = rows.count, steps = s.steps.size(), out = s.out, width = s.width;
  const Index spacing = s.target.axis[2], row_size = s.row_size();
  const bool is_dense = s.together == 1 || spacing == out;
  const Index calls = divide_up(width, kPanel * kLanes) * divide_up(steps, kAtOnce);
  const Index share = divide_up(ahead.count, calls * divide_up(total, kChunk));
  const Index rows_each = divide_up(kChunk, calls);
  for (Index first = 0; first < total; first += kChunk) {
    Index next = first + kChunk;
    const Index count = std::min(kChunk, total - first);
    const float* columns[kChunk];
    for (Index row = 0; row < count; ++row) {
      const float* from = columns[row] = gradient + rows.each[first + row].target;
      const Index filled = rows.each[first + row].columns;
      if (is_dense && filled * D == width) continue;
      float* to = spare + kChunk * kPanel * kLanes + row * row_size;
      for (Index i = filled / kLanes * kLanes; i < width / D; i += kLanes) at(to + i) = Vector{};
      if (is_dense) copy(to, from, filled);
      for (Index i = 0; !is_dense && i < filled; i += out)
        copy(to + i, from, out), from += spacing * (i + out < filled);
      columns[row] = to;
    }
    for (Index start = 0; start < width; start += kPanel * kLanes) {
      const Index own = s.panel_width(start);
      for (Index row = 0; row < count; ++row)
        for (Index lane = 0; lane < own; lane += kLanes) {
          const Vector some = repeat<kLanes / D>(columns[row] + (start + lane) / D);
          at(spare + row * own + lane) = pick<1, D, 0>(some, some, kEachLane);
        }
      for (Index step = 0; step < steps; step += kAtOnce) {
        std::int32_t some[kAtOnce];
        for (Index r = 0; r < kAtOnce; ++r) some[r] = s.steps[std::min(step + r, steps - 1)];
        // Meanwhile, a share of the next chunk's gradient and of the next block's source.
        for (const Index end = std::min({next + rows_each, first + 2 * kChunk, total}); next < end;
             ++next)
          prefetch(gradient + rows.each[next].target, is_dense ? rows.each[next].columns : 1);
        prefetch_share(ahead, share);
        add_products<D>(own, buffer, some, &rows.sources[first], count, spare,
                        sums + start * height + step * own);
      }
    }
  }
}

template <int D = std::min(kMaxDepth, kLanes)>
Routines routines(Index depth) {
  if constexpr (D > 1)
    if (depth < D) return routines<D / 2>(depth);
  return {pack_in_order<D>, load, forward<D>, filter_gradient<D>};
}

constexpr InstructionSet kSet{{kLanes, kPanel}, routines<>};
