// Vectors of `kLanes` floats, and the matrix product that keeps its sums in them.

typedef float Vector __attribute__((vector_size(4 * kLanes)));

// A load and a store at any address, of a vector or a float. Clang can forget that a reference to a
// vector is unaligned.
template <typename T = Vector>
TARGET inline T at(const float* place) {
  T found;
  std::memcpy(&found, place, sizeof found);
  return found;
}
TARGET inline void put(float* place, Vector values) { std::memcpy(place, &values, sizeof values); }
inline void put(float* place, float value) { *place = value; }

// A vector of which only the first `count` floats may be read.
TARGET inline Vector up_to(const float* from, Index count) {
  return count < kLanes ? Vector(load_some(from, count)) : at(from);
}

// `memcpy` for a few floats, where its call would cost more than its work.
TARGET inline void copy(float* to, const float* from, Index count) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) put(to + i, at(from + i));
  if (i < count) store_some(to + i, load_some(from + i, count - i), count - i);
}

// Asks for `count` floats from `place` on, so that they arrive while other work goes on. They may
// lie outside the tensor.
inline void prefetch(const float* tensor, Index place, Index count) {
  const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(tensor) + 4 * place;
  for (Index i = 0; i < count; i += 16) {
    __builtin_prefetch(reinterpret_cast<const void*>(start + 4 * i), 0, 2);
  }
}

// Rounds `count` up to whole vectors.
TARGET inline void clear(float* to, Index count) {
  for (Index i = 0; i < count; i += kLanes) {
    put(to + i, Vector{});
    // Or else the compiler calls `memset`.
    asm("");
  }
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

// The larger of each two, or NaN if either is.
TARGET inline Vector larger(Vector a, Vector b) {
  typedef int Bits __attribute__((vector_size(4 * kLanes)));
  return Vector(Bits(a > b ? a : b) | (a != a));
}

template <typename T>
TARGET inline T clipped(T values, Range range) {
  const T floor = range.floor - T{}, ceiling = range.ceiling - T{};
  values = floor > values ? floor : values;
  return ceiling < values ? ceiling : values;
}

template <typename T>
TARGET inline T ended(T values, T addend, const Ending& ending) {
  return ending.adds_last ? clipped(values, ending.range) + addend
                          : clipped(values + addend, ending.range);
}

// Clips the first `count` of the values, adds any addend, and stores them at `place`.
TARGET __attribute__((always_inline)) inline void store_ended(Vector values, const Ending& ending,
                                                              Index place, Index count,
                                                              float* target) {
  values = ending.addend ? ended(values, up_to(ending.addend + place, count), ending)
                         : clipped(values, ending.range);
  if (__builtin_expect(count >= kLanes, true)) return put(target + place, values);
  store_some(target + place, values, count);
}

// An output is `factor * max(sign * sums) + bias`, over a pooling's window.
struct Affine {
  Vector sign, factor, bias;

  // That of `count` channels from `first` on.
  TARGET static Affine of(const Ending& ending, Index first, Index count = kLanes) {
    const Vector one = 1 - Vector{},
                 factor = ending.factor ? up_to(ending.factor + first, count) : one;
    const Vector sign = ending.pools_first ? one : factor < 0 ? -one : one;
    return {sign, sign * factor, ending.bias ? up_to(ending.bias + first, count) : Vector{}};
  }
};

// Gives the first `count` rows of sums their ending, and stores them at `place` and then every
// `along` floats. Each vector begins at one of the `columns`, and `first` numbers column 0 among
// all the kernels' channels. The stores to one cache line follow one another, which can be twice as
// fast.
template <int V>
TARGET __attribute__((always_inline)) inline void put_ended(const Vector (&sums)[kAtOnce][V],
                                                            Index count, Ending ending, Index first,
                                                            const Index (&columns)[V], Index place,
                                                            Index along, float* target) {
  Affine affine[V];
#pragma GCC unroll 4
  for (int v = 0; v < V; ++v) affine[v] = Affine::of(ending, first + columns[v]);
#pragma GCC unroll 6
  for (int r = 0; r < kAtOnce; ++r, place += along) {
    if (r >= count) break;
#pragma GCC unroll 4
    for (int v = 0; v < V; ++v)
      store_ended(sums[r][v] * affine[v].factor + affine[v].bias, ending, place + columns[v],
                  kLanes, target);
  }
}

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

// Multiplies `count` rows by one panel, which is `width` wide. Their sums go `apart`.
template <int D, int V = kPanel>
TARGET void products(Index width, const float* buffer, const std::int32_t* sources, Index count,
                     const std::vector<std::int32_t>& steps, const float* panel, float* to,
                     Index apart) {
  if constexpr (V > 1)
    if (width < V * kLanes)
      return products<D, V - 1>(width, buffer, sources, count, steps, panel, to, apart);
  for (Index first = 0; first < count; first += kAtOnce) {
    Vector sums[kAtOnce][V];
    multiply<V, D>(buffer, sources + first, steps.data(), steps.size(), panel, sums);
#pragma GCC unroll 6
    for (int r = 0; r < kAtOnce; ++r, to += apart) {
      join<V, D>(sums[r]);
#pragma GCC unroll 4
      for (int v = 0; v < (V + D - 1) / D; ++v) put(to + v * kLanes, sums[r][v]);
    }
  }
}

// The same product the other way round: the `steps` are its rows, and the `count` rows are summed
// over. `totals` has room for the steps, rounded up to `kAtOnce`. `meanwhile` is called for each of
// those.
template <int D, int V = kPanel, typename Meanwhile>
TARGET void add_products(Index width, const float* buffer, const std::vector<std::int32_t>& steps,
                         const std::int32_t* sources, Index count, const float* panel,
                         float* totals, Meanwhile meanwhile) {
  if constexpr (V > 1)
    if (width < V * kLanes)
      return add_products<D, V - 1>(width, buffer, steps, sources, count, panel, totals, meanwhile);
  for (Index step = 0, last = steps.size() - 1; step <= last; step += kAtOnce) {
    meanwhile();
    std::int32_t some[kAtOnce];
#pragma GCC unroll 6
    for (int r = 0; r < kAtOnce; ++r) some[r] = steps[std::min(step + r, last)];
    Vector sums[kAtOnce][V];
    multiply<V, D>(buffer, some, sources, count, panel, sums);
#pragma GCC unroll 6
    for (int r = 0; r < kAtOnce; ++r)
#pragma GCC unroll 4
      for (int v = 0; v < V; ++v, totals += kLanes) put(totals, at(totals) + sums[r][v]);
  }
}
