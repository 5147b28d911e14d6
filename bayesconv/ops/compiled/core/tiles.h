// Lays out a convolution under Winograd's transform (Lavin and Gray 2016), over the last two axes.
//
// Along one axis, `m` outputs of `r` taps read `m + r - 1` entries. Take the filter as a
// polynomial: then the `m r` products become one for each of `m + r - 1` *points*, at which it is
// evaluated. So a *tile* of 4 x 4 outputs under a 3 x 3 filter takes 36 products in place of 144.
// At each point they are a matrix product, whose rows are tiles and whose columns are the output
// channels.
//
// A volume's first axis keeps its plain sums. A *stack* holds a tile's neighbours along that axis.
// Under a dilation, a tile's outputs lie as far apart as the taps do.

#pragma once

#include <optional>

#include "sweep.h"

namespace bayesconv {

// The most points along an axis, and in a plane. Rounding errors grow quickly with more.
constexpr int kMostPoints = 8, kMostInPlane = 36;

// The positive points, for each number of them. These round less than whole numbers would.
constexpr float root_of(int points, int pair) {
  constexpr float kRoots[3][3] = {{1}, {0.625, 1.5}, {0.5, 1, 2}};
  return kRoots[points / 2 - 2][pair];
}

constexpr float power(float z, int k) { return k ? z * power(z, k - 1) : 1; }

// Polynomials in `u`, lowest power first, that vanish at the squares of the positive points.
template <int N>
struct Lagrange {
  // One for `all` of them, and for each one that of the `others`. With that one as `Q`, the basis
  // polynomial of the point `z` is `x (x + z) Q(x^2)` times its scale, which makes it 1 at `z`.
  float all[N / 2]{1}, others[N / 2][N / 2]{}, scales[N / 2]{};

  constexpr Lagrange() {
    for (int i = 0; i < N / 2 - 1; ++i) {
      const float u = power(root_of(N, i), 2);
      add_root(all, u);
      double value = 2 * u;
      others[i][0] = 1;
      for (int k = 0; k < N / 2 - 1; ++k)
        if (k != i)
          add_root(others[i], power(root_of(N, k), 2)), value *= u - power(root_of(N, k), 2);
      scales[i] = 1 / value;
    }
  }

  static constexpr void add_root(float* terms, float u) {
    for (int k = N / 2 - 1; k >= 0; --k) terms[k] = (k ? terms[k - 1] : 0) - u * terms[k];
  }
};

// The tiles along one axis, which cover `size` outputs.
struct TileAxis {
  Index size, taps, gap, points;

  Index outputs() const { return points + 1 - taps; }
  Index count() const { return size / reach() * gap + std::min(gap, size % reach()); }
  Index start(Index tile) const {
    return gap == 1 ? tile * outputs() : tile / gap * reach() + tile % gap;
  }
  Index outputs_from(Index start) const {
    return start + reach() <= size ? outputs() : divide_up(size - start, gap);
  }
  Index reach() const { return outputs() * gap; }
};

// Some stacks, under some columns of one group of one kernel.
struct Share {
  Index matrix, part, first_stack, end_stack, first_column, end_column;
};

class Tiles : public Direction {
 public:
  TileAxis down, across;
  // The outputs along the first axis, those of a stack, and the slices of the source that it reads.
  Index deep, stack, slices;
  // The points of a plane, the terms of each sum there, and the stacks that are multiplied at once.
  Index points, terms, block;
  // A matrix is shared out by `parts` of its stacks, and by `bands` of `band` columns.
  Index parts, bands, band;

  // The cheapest tiles, if any should beat a `Sweep`.
  static std::optional<Tiles> chosen(const Geometry& g, const Lines& lines, Result result,
                                     Vectors vectors, Index threads) {
    for (int a = 0; a < 3; ++a)
      if (g.stride[a] > 1 || g.pool[a] > 2 || (g.pool[a] > 1 && g.dilation[a] > 1)) return {};
    std::vector<Tiles> ways{Tiles(g, lines, result)};
    if (g.input[0] == 1 && g.output[0] == 1 && g.filter[0] == 1 && g.filter[1] > 1)
      ways.push_back(by_lines(g, lines, result));
    // An example's own output must not depend on their number.
    const Index examples = result == Result::kOutput ? 16 : g.examples;
    double least = ways[0].cycles_of_sweep(vectors);
    std::optional<Tiles> best;
    for (Tiles& tiles : ways)
      for (Index high : {1, 4, 6, 8})
        for (Index wide : {1, 4, 6, 8}) {
          tiles.down.points = high, tiles.across.points = wide, tiles.points = high * wide;
          if (!tiles.is_valid() || tiles.cycles(vectors, examples) >= least) continue;
          least = tiles.cycles(vectors, examples), best = tiles;
        }
    if (best) best->share_out(vectors, threads, result == Result::kFilterGradient);
    return best;
  }

  Index stacks() const { return counts()[0] * counts()[1] * counts()[2] * counts()[3]; }
  Index shares() const { return g.kernels * g.groups * bands * parts; }

  Share share(Index index) const {
    const Index part = index % parts, first = index / parts % bands * band;
    return {index / parts / bands,         part,  stacks() * part / parts,
            stacks() * (part + 1) / parts, first, std::min(first + band, out)};
  }

  // A stack's example, and its number along each axis.
  using Cursor = std::array<Index, 4>;
  Cursor counts() const {
    return {g.examples, divide_up(deep, stack), down.count(), across.count()};
  }

 private:
  // The floats of a block's points, and of a band's weights, that the second cache should hold.
  static constexpr Index kBlockFloats = 1 << 15, kBandFloats = 1 << 16;

  Tiles(const Geometry& geometry, const Lines& along, Result result)
      : Direction(geometry, along, result),
        down{size_of(1), g.filter[1], g.dilation[1], 1},
        across{size_of(2), g.filter[2], g.dilation[2], 1},
        deep(size_of(0)),
        terms(g.filter[0] * in) {}

  // An image as a volume of single lines, whose height then keeps its plain sums. With few channels
  // the second transform would cost more than it saves.
  static Tiles by_lines(Geometry g, Lines lines, Result result) {
    std::swap(lines[0], lines[1]);
    for (Triple* each : {&g.filter, &g.dilation, &g.pool, &g.windows, &g.x.axis, &g.y.axis})
      std::swap((*each)[0], (*each)[1]);
    return Tiles(g, lines, result);
  }

  Index size_of(int a) const { return std::min(kept(a), lines[a].count); }

  bool is_valid() const {
    auto suits = [](const TileAxis& axis, Index pool) {
      return (axis.taps == 1 ? axis.points == 1 : axis.outputs() > 1) && axis.outputs() % pool == 0;
    };
    if (g.filter[0] > kMostPoints || (g.filter[0] > 1 && g.dilation[0] > 1)) return false;
    return 1 < points && points <= kMostInPlane && suits(down, g.pool[1]) &&
           suits(across, g.pool[2]);
  }

  // Both are for one example. A product of vectors takes a little over half a cycle.
  double cycles_of_sweep(Vectors vectors) const {
    const double outputs = 1.0 * deep * down.size * across.size * out / vectors.lanes;
    return outputs * (0.55 * terms * down.taps * across.taps + 6);
  }

  double cycles(Vectors vectors, Index examples) const {
    const double columns = divide_up(out, vectors.lanes),
                 rows = 1.0 * deep * down.count() * across.count();
    const double transforms = 4 * (columns + divide_up(in, vectors.lanes)) + 2;
    const double weights = 4 * columns * terms / std::max<Index>(examples, 1);
    return rows * (points * (0.55 * columns * terms + transforms) + 120) + points * weights;
  }

  // Each part transforms the weights for itself, and each band the source.
  void share_out(Vectors vectors, Index threads, bool sums_rows) {
    const Index panel = vectors.lanes * vectors.per_panel, matrices = g.kernels * g.groups;
    const Index rows = std::clamp<Index>(kBlockFloats / (points * in), sums_rows ? 48 : 24, 48) /
                       kAtOnce * kAtOnce;
    stack = whole_vectors(divide_up(deep, divide_up(deep, rows)), g.pool[0]);
    slices = stack + g.filter[0] - 1, block = std::max<Index>(rows / stack, 1);
    const Index all_rows = matrices * stacks() * stack;
    bands = divide_up(out, std::max<Index>(kBandFloats / (points * terms), 64));
    if (all_rows < 48 * threads) bands = std::max(bands, divide_up(threads, matrices));
    band = whole_vectors(divide_up(out, bands), panel), bands = divide_up(out, band);
    const Index each =
        threads > 1 ? std::clamp<Index>(all_rows * bands / (192 * threads), 1, 4) : 1;
    parts = std::min(divide_up(each * threads, matrices * bands), stacks());
  }
};

}  // namespace bayesconv
