// What the passes of a normalisation work on.

#pragma once

#include "geometry.h"

namespace bayesconv {

// A stretch of `count` floats, whose channels repeat every `period`. An output is
// `(x - mean) * factor + bias`, and then has its ending. All that belongs to channels is given
// for a whole period.
struct ChannelRun {
  Index count, period;
  const float *x, *gradient, *mean;
  Ending ending;
};

// For `g`, the gradient by the output before it is clipped, and `c = x - mean`:
enum class ChannelPass {
  // Adds `c` to `first`, and its square to `second`.
  kMoments,
  // Stores the outputs.
  kOutputs,
  // Adds `g` to `first`, and `g c` to `second`. Stores `g`, unless the target is null.
  kGradientSums,
  // Stores `factor * (g - first - c * second)`.
  kInputGradient
};

}  // namespace bayesconv
