// Moves a run of windows between the fine and the coarse tensor. It needs a whole vector of
// channels. `choices` lies as the coarse one does, and only a maximum cannot do without it.
template <Between How>
TARGET void between(const Windows& s, const WindowRun& run, const float* from, float* choices,
                    float* to) {
  const Index channels = s.channels, step = s.window[2] * channels, size = run.size;
  const Entry* const entries = run.entries;
  for (Index i = 0, count = run.count, fine = run.fine, coarse = run.coarse; i < count;
       ++i, fine += step, coarse += channels)
    for (Index lane = 0; lane < channels; lane += kLanes) {
      // The last vector overlaps the one before it.
      const Index own = std::min(lane, channels - kLanes), first = fine + own, place = coarse + own;
      Vector choice = How != Between::kMaximum && choices ? at(choices + place) : Vector{};
      Vector value = How == Between::kGather
                         ? Vector{}
                         : at(from + (How == Between::kSpread ? place : first + entries[0].offset));
      for (Index e = How == Between::kMaximum; e < size; ++e) {
        const Vector number = choices ? repeat<1>(&entries[e].number) : Vector{};
        if constexpr (How == Between::kSpread) {
          put(to + first + entries[e].offset, choice == number ? value : Vector{});
        } else if (const Vector other = at(from + first + entries[e].offset);
                   How == Between::kGather) {
          value += choice == number ? other : Vector{};
        } else {
          choice = other > value ? number : choice, value = larger(other, value);
        }
      }
      if (How != Between::kSpread) put(to + place, value);
      if (How == Between::kMaximum) put(choices + place, choice);
    }
}

inline void window_run(Between how, const Windows& s, const WindowRun& run, const float* from,
                       float* choices, float* to) {
  if (how == Between::kMaximum) return between<Between::kMaximum>(s, run, from, choices, to);
  (how == Between::kGather ? between<Between::kGather> : between<Between::kSpread>)(s, run, from,
                                                                                    choices, to);
}
