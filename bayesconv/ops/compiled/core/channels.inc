// One pass of a normalisation over the number, or the vector of them, at `place` and `channel`.
template <ChannelPass Pass, typename T>
TARGET __attribute__((always_inline)) inline void visit_channels(const ChannelRun& run, Index place,
                                                                 Index channel, float* first,
                                                                 float* second, float* target) {
  const T centred = at<T>(run.x + place) - at<T>(run.mean + channel);
  T term = centred;
  if constexpr (Pass != ChannelPass::kMoments) {
    const Ending& ending = run.ending;
    const T factor = at<T>(ending.factor + channel);
    T y = centred * factor + at<T>(ending.bias + channel);
    if constexpr (Pass == ChannelPass::kOutputs) {
      y = ending.addend ? ended(y, at<T>(ending.addend + place), ending) : clipped(y, ending.range);
      return put(target + place, y);
    }
    if (ending.addend && !ending.adds_last) y += at<T>(ending.addend + place);
    term = y <= ending.range.floor ? T{} : at<T>(run.gradient + place);
    term = y >= ending.range.ceiling ? T{} : term;
    if constexpr (Pass == ChannelPass::kInputGradient)
      return put(target + place,
                 factor * (term - at<T>(first + channel) - centred * at<T>(second + channel)));
    if (target) put(target + place, term);
  }
  put(first + channel, at<T>(first + channel) + term);
  put(second + channel, at<T>(second + channel) + term * centred);
}

template <ChannelPass Pass>
TARGET void over_channels(const ChannelRun run, float* first, float* second, float* target) {
  for (Index start = 0; start < run.count; start += run.period) {
    const Index count = std::min(run.period, run.count - start);
    Index i = 0;
    for (; i + kLanes <= count; i += kLanes)
      visit_channels<Pass, Vector>(run, start + i, i, first, second, target);
    for (; i < count; ++i) visit_channels<Pass, float>(run, start + i, i, first, second, target);
  }
}

inline void channel_pass(ChannelPass pass, const ChannelRun& run, float* first, float* second,
                         float* target) {
  constexpr std::array kPasses{
      over_channels<ChannelPass::kMoments>, over_channels<ChannelPass::kOutputs>,
      over_channels<ChannelPass::kGradientSums>, over_channels<ChannelPass::kInputGradient>};
  kPasses[int(pass)](run, first, second, target);
}
