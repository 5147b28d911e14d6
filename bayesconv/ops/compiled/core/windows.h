// Lays out a pooling whose strides equal its window. The *fine* tensor is the one before pooling.

#pragma once

#include "geometry.h"

namespace bayesconv {

// A *choice* numbers one entry of a window. Without any choices, all its entries count.
enum class Between {
  // From the fine tensor: the first of the largest entries, and its choice.
  kMaximum,
  // From the fine tensor: the sum of the chosen entries.
  kGather,
  // To the fine tensor: each chosen entry gets its window's value, and the others zero.
  kSpread
};

// Where an entry of a window lies from the window's start, and its number as a choice.
struct Entry {
  Index offset;
  float number;
};

// Neighbouring windows along the last axis, which all have the same entries.
struct WindowRun {
  Index fine, coarse, count, size;
  Entry entries[kLargestWindow];
};

class Windows {
 public:
  Shape coarse_shape;
  Index channels, examples;
  Triple window{1, 1, 1}, fine{1, 1, 1}, coarse{1, 1, 1}, pad{};

  Windows(const Shape& pool, bool pads, const Shape& shape) : coarse_shape(shape) {
    const Index rank = pool.size();
    check_window(pool, std::clamp<Index>(rank, 1, 3));
    require(Index(shape.size()) == rank + 2 && shape.back() >= 4,
            "The input must have rank + 2 axes, and at least four channels", shape);
    count_of(shape);
    examples = shape[0], channels = shape.back();
    for (Index i = 0, a = 3 - rank; i < rank; ++i, ++a) {
      window[a] = pool[i], fine[a] = shape[1 + i];
      std::tie(coarse[a], pad[a]) = pooled(fine[a], window[a], pads);
      coarse_shape[1 + i] = coarse[a];
    }
  }

  // Whether some entries lie in no window.
  bool leaves_rest() const {
    for (int a = 0; a < 3; ++a)
      if (coarse[a] * window[a] < fine[a]) return true;
    return false;
  }

  // A piece is part of one line of windows.
  Index pieces() const { return examples * coarse[0] * coarse[1] * divide_up(coarse[2], kPiece); }

  template <typename Visit>
  void runs_of(Index piece, Visit visit) const {
    const Index in_line = divide_up(coarse[2], kPiece), line = piece / in_line,
                plane = line / coarse[1];
    const Index end = std::min((piece % in_line + 1) * kPiece, coarse[2]);
    const Index whole = (fine[2] + pad[2]) / window[2];
    for (Index first = piece % in_line * kPiece; first < end;) {
      const bool is_cut = (first == 0 && pad[2] > 0) || first >= whole;
      const Index count = is_cut ? 1 : std::min(end, whole) - first;
      WindowRun run;
      run.fine = plane / coarse[0] * fine[0] * fine[1] * fine[2] * channels;
      run.coarse = (line * coarse[2] + first) * channels, run.count = count;
      list_entries({plane % coarse[0], line % coarse[1], first}, run);
      visit(run);
      first += count;
    }
  }

 private:
  static constexpr Index kPiece = 256;

  void list_entries(const Triple& at, WindowRun& run) const {
    Triple low, high;
    for (int a = 0; a < 3; ++a) {
      low[a] = std::max<Index>(at[a] * window[a] - pad[a], 0);
      high[a] = std::min((at[a] + 1) * window[a] - pad[a], fine[a]);
    }
    run.size = 0;
    for (Index d = low[0]; d < high[0]; ++d)
      for (Index h = low[1]; h < high[1]; ++h)
        for (Index w = low[2]; w < high[2]; ++w, ++run.size)
          run.entries[run.size] = {((d * fine[1] + h) * fine[2] + w) * channels, float(run.size)};
  }
};

}  // namespace bayesconv
