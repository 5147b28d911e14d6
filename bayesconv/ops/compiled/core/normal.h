// Draws the normal numbers of `weights/noise.py`, which defines them, in one pass over memory.

#pragma once

#include "instructions.h"
#include "threads.h"

namespace bayesconv {

// Draws `start` onwards of one stream, as `[count] + shape of a draw`.
class Normal {
 public:
  // A mean or a scale, and the floats from one draw's to the next. Null stands for 0 or 1.
  struct Operand {
    const float* values;
    Index step;
  };

  Normal(Index key, Index start, const Shape& shape) : key_(key), start_(start), shape_(shape) {
    require(!shape.empty(), "`shape` must begin with the number of draws", shape);
    count_of(shape);
    size_ = count_of(Shape(shape.begin() + 1, shape.end()));
    pairs_ = divide_up(size_, 8) * 4;
  }

  Operand operand(const float* values, const Shape& shape) const {
    if (shape == shape_) return {values, size_};
    if (shape == Shape(shape_.begin() + 1, shape_.end())) return {values, 0};
    require(shape == Shape{0}, "`mean` and `scale` must be empty, or as one draw or all", shape);
    return {nullptr, 0};
  }

  void draw(Operand mean, Operand scale, Threads threads, float* to) const {
    const InstructionSet* const set = filled_set(threads.lanes, threads.lanes);
    const Index batches = divide_up(pairs_, kPairs), count = shape_[0] * batches;
    const float* const turns = circle();
    Helpers::run(count, threads.for_floats(count * kPairs), [&](Tasks tasks) {
      float numbers[2][kPairs];
      for (Index task; tasks.next(task);) {
        const Index own = task / batches, pair = task % batches * kPairs;
        const std::uint64_t counter = (start_ + own) * (pairs_ / 4) + pair / 4;
        set->normal_numbers(key_, counter, turns, numbers[0], numbers[1]);
        // A draw holds the first number of every pair, and then the second.
        for (Index half = 0, first = pair; half < 2; ++half, first += pairs_) {
          const Index some = std::min({Index{kPairs}, pairs_ - pair, size_ - first});
          auto place = [&](Operand a) {
            return a.values ? a.values + own * a.step + first : nullptr;
          };
          if (some > 0)
            set->scaled(numbers[half], place(scale), place(mean), some, to + own * size_ + first);
        }
      }
    });
  }

 private:
  const std::uint64_t key_, start_;
  const Shape shape_;
  Index size_, pairs_;

  // The sine and the cosine of each angle in turn.
  static const float* circle() {
    static const auto table = [] {
      std::array<float, 2 << kAngleBits> found;
      for (int i = 0; i < 1 << kAngleBits; ++i) {
        const float angle = (i + 0.5f) * float(2 * M_PI / (1 << kAngleBits));
        found[2 * i] = std::sin(angle), found[2 * i + 1] = std::cos(angle);
      }
      return found;
    }();
    return table.data();
  }
};

}  // namespace bayesconv
