// Winograd's three transforms, along one axis and over a plane. See `tiles.h`.
//
// `N` points are 0, then pairs `z` and `-z`, then infinity. A pair shares the sums over the even
// and the odd powers of `z`, which halves the work.

// From the `K` coefficients of a polynomial to its values. The one at infinity is the last of them.
template <int N, int K>
struct Evaluation {
  static constexpr int kIn = K, kOut = N;
  TARGET __attribute__((always_inline)) static void apply(const Vector* x, Vector* y) {
    y[0] = x[0], y[N - 1] = x[K - 1];
#pragma GCC unroll 3
    for (int pair = 0; pair < N / 2 - 1; ++pair) {
      const float z = root_of(N, pair);
      Vector parts[2] = {x[0], x[K > 1]};
#pragma GCC unroll 5
      for (int k = 2; k < K; ++k) parts[k % 2] += power(z, k - k % 2) * x[k];
      y[1 + 2 * pair] = parts[0] + z * parts[1], y[2 + 2 * pair] = parts[0] - z * parts[1];
    }
  }
};

// The transpose of `Evaluation`: from products at the points to `K` outputs or weights.
template <int N, int K>
struct Summation {
  static constexpr int kIn = N, kOut = K;
  TARGET __attribute__((always_inline)) static void apply(const Vector* x, Vector* y) {
    y[0] = x[0];
    if constexpr (N > 1) y[K - 1] = x[N - 1];
#pragma GCC unroll 3
    for (int pair = 0; pair < N / 2 - 1; ++pair) {
      const Vector a = x[1 + 2 * pair], b = x[2 + 2 * pair], parts[2] = {a + b, a - b};
#pragma GCC unroll 7
      for (int k = 0; k < K; ++k) {
        const Vector term = power(root_of(N, pair), k) * parts[k % 2];
        y[k] = pair == 0 && 0 < k && k < K - 1 ? term : y[k] + term;
      }
    }
  }
};

// The transpose of Lagrange's interpolation, which takes `N` entries of the source to the points.
template <int N>
struct Interpolated {
  static constexpr int kIn = N, kOut = N, kRoots = N / 2 - 1;
  TARGET __attribute__((always_inline)) static void apply(const Vector* x, Vector* y) {
    y[0] = x[0], y[N - 1] = x[N - 1];
    if constexpr (N > 1) {
      constexpr Lagrange<N> kBasis;
#pragma GCC unroll 3
      for (int i = 0; i < kRoots; ++i) {
        y[0] += kBasis.all[i + 1] / kBasis.all[0] * x[2 * i + 2];
        y[N - 1] += kBasis.all[i] * x[2 * i + 1];
        Vector odd = x[N - 3], even = x[N - 2];
#pragma GCC unroll 2
        for (int k = 0; k < kRoots - 1; ++k)
          odd += kBasis.others[i][k] * x[2 * k + 1], even += kBasis.others[i][k] * x[2 * k + 2];
        const float of_odd = kBasis.scales[i] * root_of(N, i);
        even *= kBasis.scales[i];
        y[1 + 2 * i] = even + of_odd * odd, y[2 + 2 * i] = even - of_odd * odd;
      }
    }
  }
};

template <int N, int>
using Interpolation = Interpolated<N>;

// Transforms `count` sets of runs of `floats`, whose places `from` lists. A set's results go
// `apart`, and the next set's follow `next` floats on. Each is stored in whole vectors.
template <typename Kind>
TARGET void transform(const float* const* from, Index count, Index floats, float* to, Index apart,
                      Index next) {
  auto one = [&](Index i, Index filled) TARGET __attribute__((always_inline)) {
    Vector x[Kind::kIn], y[Kind::kOut];
#pragma GCC unroll 8
    for (int k = 0; k < Kind::kIn; ++k) x[k] = up_to(from[k] + i, filled);
    Kind::apply(x, y);
#pragma GCC unroll 8
    for (int k = 0; k < Kind::kOut; ++k) put(to + k * apart + i, y[k]);
  };
  for (; count > 0; --count, from += Kind::kIn, to += next) {
    Index i = 0;
    for (; i + kLanes <= floats; i += kLanes) one(i, kLanes);
    if (i < floats) one(i, std::min<Index>(floats - i, kLanes - 1));
  }
}

// The same transform down the columns of a plane and then along its lines, a vector at a time. With
// every size known, that is far quicker on short runs than two calls of `transform`.
template <typename Kind>
TARGET void transform_square(const float* const* from, Index floats, float* to, Index apart) {
  auto one = [&](Index i, Index filled) TARGET __attribute__((always_inline)) {
    Vector x[Kind::kIn], y[Kind::kOut], between[Kind::kOut][Kind::kIn];
#pragma GCC unroll 6
    for (int w = 0; w < Kind::kIn; ++w) {
#pragma GCC unroll 6
      for (int h = 0; h < Kind::kIn; ++h) x[h] = up_to(from[w * Kind::kIn + h] + i, filled);
      Kind::apply(x, y);
#pragma GCC unroll 6
      for (int h = 0; h < Kind::kOut; ++h) between[h][w] = y[h];
    }
    float* next = to + i;
#pragma GCC unroll 6
    for (int h = 0; h < Kind::kOut; ++h) {
      Kind::apply(between[h], y);
#pragma GCC unroll 6
      for (int w = 0; w < Kind::kOut; ++w, next += apart) {
        // Or else the compiler keeps a table of all the places.
        asm("" : "+r"(next));
        put(next, y[w]);
      }
    }
  };
  Index i = 0;
  for (; i + kLanes <= floats; i += kLanes) one(i, kLanes);
  if (i < floats) one(i, std::min<Index>(floats - i, kLanes - 1));
}

// One axis of a `PlaneTransform`, with the numbers of runs that it reads and makes.
struct AxisTransform {
  void (*run)(const float* const*, Index, Index, float*, Index, Index);
  // Null but for six points.
  void (*square)(const float* const*, Index, float*, Index);
  Index in, out;
};

template <template <int, int> class Kind, int N = kMostPoints, int K = N - 1>
AxisTransform axis_transform(Index points, Index count = 2) {
  if constexpr (N > 1)
    if (points < N)
      return axis_transform<Kind, N == 4 ? 1 : N - 2, N == 4 ? 1 : N - 3>(points, count);
  if constexpr (K > 2)
    if (count < K) return axis_transform<Kind, N, K - 1>(points, count);
  AxisTransform axis{transform<Kind<N, K>>, nullptr, Kind<N, K>::kIn, Kind<N, K>::kOut};
  if constexpr (N == 6) axis.square = transform_square<Kind<N, K>>;
  return axis;
}

// A transform along the height, and then one along the width. It stays in the first cache.
class PlaneTransform {
 public:
  PlaneTransform(AxisTransform down, AxisTransform across) : down_(down), across_(across) {
    for (Index i = 0; i < down.out * across.in; ++i) halfway_[i] = between_ + i * kPitch;
  }

  // `from` lists the runs column by column, and is moved along. The results go line by line.
  void operator()(const float** from, Index floats, float* to, Index apart) {
    if (down_.square && down_.square == across_.square)
      return down_.square(from, floats, to, apart);
    for (;; floats -= kRun, to += kRun) {
      const Index own = std::min(floats, kRun);
      if (down_.in == 1) {
        across_.run(from, 1, own, to, apart, 0);
      } else {
        down_.run(from, across_.in, own, between_, across_.in * kPitch, kPitch);
        across_.run(halfway_, down_.out, whole_vectors(own, kLanes), to, apart,
                    across_.out * apart);
      }
      if (floats <= kRun) return;
      for (Index i = 0; i < down_.in * across_.in; ++i) from[i] += kRun;
    }
  }

  // The same for runs that follow one another line by line, `step` floats apart.
  void operator()(const float* first, Index step, Index floats, float* to, Index apart) {
    const float* from[kMostInPlane];
    for (Index w = 0; w < across_.in; ++w)
      for (Index h = 0; h < down_.in; ++h)
        from[w * down_.in + h] = first + (h * across_.in + w) * step;
    (*this)(from, floats, to, apart);
  }

 private:
  // The floats that are taken at a time, and how far apart they are kept.
  static constexpr Index kRun = 96, kPitch = 112;
  const AxisTransform down_, across_;
  alignas(64) float between_[kMostInPlane * kPitch];
  const float* halfway_[kMostInPlane];
};
