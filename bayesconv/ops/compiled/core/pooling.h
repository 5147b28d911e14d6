// A pooling on its own, its gradient, and the gradient of that.

#pragma once

#include "instructions.h"

namespace bayesconv {

// `choices` may be null, unless a maximum is to fill them.
inline void pool(Between how, const Windows& s, Threads threads, const float* from, float* choices,
                 float* to) {
  const InstructionSet* const set = filled_set(threads.lanes, s.channels);
  const Index floats = s.examples * s.fine[0] * s.fine[1] * s.fine[2] * s.channels;
  if (how == Between::kSpread && s.leaves_rest()) std::fill_n(to, floats, 0.f);
  Helpers::run(s.pieces(), threads.for_floats(floats), [&](Tasks tasks) {
    for (Index piece; tasks.next(piece);)
      s.runs_of(piece,
                [&](const WindowRun& run) { set->window_run(how, s, run, from, choices, to); });
  });
}

}  // namespace bayesconv
