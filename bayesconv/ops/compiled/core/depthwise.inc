// One line's share of each depthwise pass. They need a whole vector of channels.
//
// In a *slide*, `Rows` by `Run` weights are in registers, and each output moves on by `Step`
// positions, so that `kOpen` outputs read any one position. A lone tap takes any stride as a `Step`
// of 1.

// The outputs that are taken for all the channels before the next ones. Few stay in the cache.
constexpr Index kSegment = 16;

// One run of taps in some rows of the filter, over some outputs and channels of a line.
struct Slide {
  const DepthwiseLine::Row* rows;
  Line::Tap run;
  Span outputs, channels;
  // Whether it is the first and the last over these outputs.
  bool is_first, is_last;
};

// Calls `visit(k, row, tap, values)` for the next `Step` positions, which lie `apart` from `place`
// on: each is read by that tap of the output that began `k` steps ago. Those past `end` are zeros.
template <int Rows, int Run, int Step, typename Visit>
TARGET __attribute__((always_inline)) inline void read_step(const float* const (&rows)[Rows],
                                                            Index& place, Index apart, Index end,
                                                            Visit visit) {
#pragma GCC unroll 2
  for (int i = 0; i < Step; ++i, place += apart) {
    if (__builtin_expect(std::uint64_t(place) >= std::uint64_t(end), false)) continue;
#pragma GCC unroll 3
    for (int r = 0; r < Rows; ++r) {
      const Vector values = at(rows[r] + place);
#pragma GCC unroll 7
      for (int tap = i; tap < Run; tap += Step) visit(tap / Step, r, tap, values);
    }
  }
}

// The outputs, or the input's gradient, without any addend.
struct SlidingSums {
  const float *source, *kernel;
  const Ending& ending;
  float* target;

  template <int Rows, int Run, int Step>
  TARGET void slide(const Depthwise& s, const DepthwiseLine& line, const Slide& given) const {
    constexpr int kOpen = (Run + Step - 1) / Step;
    const Slide how = given;
    const Index step = s.lines[2].step, apart = step / Step * s.source.axis[2];
    const Index along = s.lines[2].spacing * s.target.axis[2];
    const Index start = (how.outputs.start * step + how.run.offset) * s.source.axis[2];
    const Index end = s.lines[2].size * s.source.axis[2];
    const Range range = how.is_last ? ending.range : Range{-kInfinity, kInfinity};
    const float* weights = kernel + line.kernel * s.size + how.run.filter_index * s.g.groups;
    for (Index channel = how.channels.start; channel < how.channels.end; channel += kLanes) {
      const Index own = line.kernel * s.g.groups + channel;
      const Vector factor = ending.factor ? at(ending.factor + own) : 1 - Vector{};
      const Vector bias = ending.bias && how.is_first ? at(ending.bias + own) : Vector{};
      const float* rows[Rows];
      Vector w[Rows][Run], sums[kOpen] = {};
#pragma GCC unroll 3
      for (int r = 0; r < Rows; ++r) {
        rows[r] = source + how.rows[r].source + channel;
#pragma GCC unroll 7
        for (int t = 0; t < Run; ++t)
          w[r][t] = factor * at(weights + how.rows[r].weights + t * s.weights_step + channel);
      }
      Index place = start;
      auto add = [&](int k, int r, int t, Vector values) TARGET { sums[k] += w[r][t] * values; };
      auto advance = [&]() TARGET __attribute__((always_inline)) {
#pragma GCC unroll 7
        for (int k = kOpen - 1; k >= 0; --k) sums[k] = k ? sums[k - 1] : bias;
        read_step<Rows, Run, Step>(rows, place, apart, end, add);
      };
#pragma GCC unroll 6
      for (int k = 1; k < kOpen; ++k) advance();
      float* const to = target + line.target + channel;
      for (Index i = how.outputs.start * along; i != how.outputs.end * along; i += along) {
        advance();
        put(to + i, clipped(how.is_first ? sums[kOpen - 1] : sums[kOpen - 1] + at(to + i), range));
      }
    }
  }
};

// Adds to the filter's gradient, which is `totals`.
struct SlidingProducts {
  const float *x, *gradient;
  float* totals;

  template <int Rows, int Run, int Step>
  TARGET void slide(const Depthwise& s, const DepthwiseLine& line, const Slide& how) const {
    constexpr int kOpen = (Run + Step - 1) / Step;
    const Index step = s.lines[2].step, apart = step / Step * s.source.axis[2];
    const Index along = s.target.axis[2], end = s.lines[2].size * s.source.axis[2];
    const Index start = (how.outputs.start * step + how.run.offset) * s.source.axis[2];
    // The lanes that an earlier vector, which this one overlaps, has served.
    Vector lanes;
    for (int i = 0; i < kLanes; ++i) lanes[i] = i;
    const auto is_served = lanes < float(-how.channels.start & (kLanes - 1));
    for (Index channel = how.channels.start; channel < how.channels.end; channel += kLanes) {
      const float* rows[Rows];
#pragma GCC unroll 3
      for (int r = 0; r < Rows; ++r) rows[r] = x + how.rows[r].source + channel;
      Vector sums[Rows][Run] = {}, open[kOpen] = {};
      Index place = start;
      auto add = [&](int k, int r, int t, Vector values) TARGET { sums[r][t] += open[k] * values; };
      auto advance = [&](Vector next) TARGET __attribute__((always_inline)) {
#pragma GCC unroll 7
        for (int k = kOpen - 1; k >= 0; --k) open[k] = k ? open[k - 1] : next;
        read_step<Rows, Run, Step>(rows, place, apart, end, add);
      };
      const float* const from = gradient + line.target + channel;
      for (Index i = how.outputs.start * along; i != how.outputs.end * along; i += along)
        advance(at(from + i));
#pragma GCC unroll 6
      for (int k = 1; k < kOpen; ++k) advance(Vector{});
#pragma GCC unroll 3
      for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 7
        for (int t = 0; t < Run; ++t) {
          float* to =
              totals + how.rows[r].weights + (how.run.filter_index + t) * s.g.groups + channel;
          put(to, at(to) + (is_served ? Vector{} : sums[r][t]));
        }
    }
  }
};

// Cuts a line into slides, each of up to nine weights.
template <int Run, int Step, typename Pass>
void slides(const Depthwise& s, const DepthwiseLine& line, const Pass& pass) {
  constexpr int kMost = Run <= 3 ? 3 : 1;
  const Index rows = line.rows.size(), count = s.lines[2].count;
  const Index channels = s.g.groups, whole = channels / kLanes * kLanes;
  // The last vector overlaps the one before it.
  const Span parts[] = {{0, whole}, {channels - kLanes, channels}};
  for (Index first = 0; first < count; first += kSegment)
    for (int part = 0; part <= (whole < channels); ++part)
      for (const Line::Tap& run : s.runs)
        for (Index row = 0; row < rows; row += kMost) {
          const Slide how{&line.rows[row],
                          run,
                          {first, std::min(first + kSegment, count)},
                          parts[part],
                          &run == &s.runs.front() && row == 0,
                          &run == &s.runs.back() && row + kMost >= rows};
          if (rows - row >= 3) {
            pass.template slide<kMost, Run, Step>(s, line, how);
          } else if (rows - row == 2) {
            pass.template slide<std::min(kMost, 2), Run, Step>(s, line, how);
          } else {
            pass.template slide<1, Run, Step>(s, line, how);
          }
        }
}

template <typename Pass>
void slide_over(const Depthwise& s, const DepthwiseLine& line, const Pass& pass) {
  const bool is_strided = s.lines[2].step > 1;
  if (s.run == 2) return slides<2, 1>(s, line, pass);
  if (s.run == 3) return is_strided ? slides<3, 2>(s, line, pass) : slides<3, 1>(s, line, pass);
  if (s.run == 5) return is_strided ? slides<5, 2>(s, line, pass) : slides<5, 1>(s, line, pass);
  s.run == 7 ? slides<7, 1>(s, line, pass) : slides<1, 1>(s, line, pass);
}

// Makes up to `kAtOnce` outputs from `first` on, for `V` vectors of channels, with no slide.
template <int V>
TARGET __attribute__((always_inline)) inline void tap_by_tap(const Depthwise& s,
                                                             const DepthwiseLine& line, Index first,
                                                             Index channel, const float* source,
                                                             const float* kernel,
                                                             const Ending& ending, float* target) {
  const Index step = s.lines[2].step, size = s.lines[2].size;
  const Index apart = step * s.source.axis[2], along = s.lines[2].spacing * s.target.axis[2];
  Vector sums[kAtOnce][V] = {}, weights[V];
  kernel += line.kernel * s.size + channel;
  for (const DepthwiseLine::Tap& tap : line.taps) {
    const Index position = first * step + tap.offset, from = tap.source + first * apart + channel;
#pragma GCC unroll 2
    for (int v = 0; v < V; ++v) weights[v] = at(kernel + tap.weights + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < kAtOnce; ++r) {
      if (std::uint64_t(position + r * step) >= std::uint64_t(size)) continue;
#pragma GCC unroll 2
      for (int v = 0; v < V; ++v)
        sums[r][v] += weights[v] * at(source + (from + r * apart) + v * kLanes);
    }
  }
  Index columns[V];
  for (int v = 0; v < V; ++v) columns[v] = channel + v * kLanes;
  put_ended(sums, s.lines[2].count - first, ending, line.kernel * s.g.groups, columns,
            line.target + first * along, along, target);
}

TARGET inline void depthwise_forward(const Depthwise& s, DepthwiseLine& line, const float* source,
                                     const float* kernel, const Ending& ending, float* target) {
  // Positions that lie a multiple of 512 bytes apart crowd one another out of the first cache. A
  // slide would then fetch each cache line once for every vector in it.
  const bool is_crowded = s.source.axis[2] % 128 == 0;
  if (s.run > 1 && !line.rows.empty() && !is_crowded && !ending.addend)
    return slide_over(s, line, SlidingSums{source, kernel, ending, target});
  s.list_taps(line);
  // A line is read in jumps, which the processor cannot foresee. So the next is fetched in order.
  const Index channels = s.g.groups, count = s.lines[2].count;
  const Index next_source = line.rows.empty() ? 0 : line.rows.back().source + s.source.axis[1];
  const Index next_target = line.target + s.target.axis[1];
  const Index most = s.source.axis[2] == channels ? count * channels : 0;
  const Index share = std::min<Index>(kAtOnce, count) * 2 * kLanes;
  // Strides read more for each output, but long ones skip most of it.
  const Index reads = std::min<Index>(s.lines[1].step * s.lines[2].step, 4);
  for (Index first = 0, fetched = 0; first < count; first += kAtOnce) {
    Index channel = 0;
    for (; channel + 2 * kLanes <= channels; channel += 2 * kLanes, fetched += share) {
      if (fetched < most) {
        prefetch(source, next_source + fetched * reads, share * reads);
        prefetch(target, next_target + fetched, share);
      }
      tap_by_tap<2>(s, line, first, channel, source, kernel, ending, target);
    }
    for (; channel < channels; channel += kLanes)
      tap_by_tap<1>(s, line, first, std::min(channel, channels - kLanes), source, kernel, ending,
                    target);
  }
}

inline void depthwise_filter_gradient(const Depthwise& s, const DepthwiseLine& line, const float* x,
                                      const float* gradient, float* totals) {
  slide_over(s, line, SlidingProducts{x, gradient, totals});
}
