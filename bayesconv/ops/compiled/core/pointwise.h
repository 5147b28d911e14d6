// Lays out a convolution whose filter covers one position, which is a plain matrix product.
//
// Its rows are read in place, and its sums go from the registers straight to the target. So unlike
// a `Sweep` it needs no buffer, which with few channels would cost as much as the products.

#pragma once

#include "sweep.h"

namespace bayesconv {

// Some rows under one panel of one kernel's columns.
struct Piece {
  Index kernel, first_row, rows, first_column;
};

class Pointwise {
 public:
  const Geometry g;

  static bool serves(const Geometry& g, Vectors vectors) {
    const Triple ones{1, 1, 1};
    // The examples must follow one another as their positions do, at offsets that fit 32 bits.
    auto is_even = [&](const Layout& layout) {
      return layout.example == positions(g) * layout.axis[2] && layout.axis[2] < (1 << 24);
    };
    return g.filter == ones && g.stride == ones && !g.is_pooled() && g.output == g.input &&
           g.groups == 1 && g.out >= vectors.per_panel * vectors.lanes && is_even(g.x) &&
           is_even(g.y);
  }

  Pointwise(const Geometry& geometry, Vectors vectors)
      : g(geometry),
        rows_(g.examples * positions(g)),
        width_(vectors.per_panel * vectors.lanes),
        panels_(divide_up(g.out, width_)),
        // A block of rows stays in the cache for all the panels, each of which is packed anew.
        blocks_(divide_up(rows_, std::clamp<Index>(kBuffer / 4 / g.in, 192, 384))),
        block_(divide_up(rows_, blocks_ * kAtOnce) * kAtOnce) {}

  Index count() const { return g.kernels * blocks_ * panels_; }
  Index panel_size() const { return g.in * width_; }

  Piece piece(Index index) const {
    const Index first = index / panels_ % blocks_ * block_;
    return {index / panels_ / blocks_, first, std::min(block_, rows_ - first),
            index % panels_ * width_};
  }

 private:
  const Index rows_, width_, panels_, blocks_, block_;

  static Index positions(const Geometry& g) { return g.input[0] * g.input[1] * g.input[2]; }
};

}  // namespace bayesconv
