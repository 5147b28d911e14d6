// A batch normalisation in training, with a ReLU and an addend, in two passes each way.
//
// The input is `[draws, rows, channels]`, and each draw has statistics and weights of its own.

#pragma once

#include "instructions.h"

namespace bayesconv {

class Normalization {
 public:
  // The statistics and the weights, `[draws, channels]` each.
  struct Channels {
    const float *mean, *variance, *gamma, *beta;
  };

  // Unless it `measures` the batch, it only applies the weights. `ending` has no factor or bias.
  Normalization(Index draws, Index rows, Index channels, bool measures, float epsilon,
                Ending ending, Threads threads)
      : draws_(draws),
        rows_(rows),
        channels_(channels),
        // Narrow rows are taken several at a time, to fill whole vectors and keep the sums apart.
        period_(channels * (channels < 64
                                ? whole_vectors(64 / channels, 16 / std::gcd<Index>(channels, 16))
                                : 1)),
        // Parts of a fixed length make the sums repeatable, and keep their rounding small.
        part_(period_ * 128),
        parts_(divide_up(rows * channels, part_)),
        measures_(measures),
        epsilon_(epsilon),
        ending_(ending),
        set_(filled_set(threads.lanes, 16)),
        threads_(threads.for_floats(draws * rows * channels)) {}

  void forward(const float* x, const float* gamma, const float* beta, float* mean, float* variance,
               float* y) const {
    std::fill_n(mean, draws_ * channels_, 0.f), std::fill_n(variance, draws_ * channels_, 0.f);
    if (measures_ && rows_) {
      // Moments about a few rows' mean do not cancel where the mean is far from zero.
      const Index few = std::min<Index>(rows_, 15);
      for (Index draw = 0; draw < draws_; ++draw)
        for (Index i = 0; i < few; ++i)
          for (Index c = 0; c < channels_; ++c)
            mean[draw * channels_ + c] +=
                x[(draw * rows_ + rows_ * (2 * i + 1) / (2 * few)) * channels_ + c] / few;
      const auto [first, second] =
          summed(ChannelPass::kMoments, x, nullptr, {mean, variance, gamma, beta}, nullptr);
      for (Index i = 0; i < draws_ * channels_; ++i) {
        mean[i] += first[i] / rows_;
        variance[i] = std::max(second[i] / rows_ - first[i] / rows_ * (first[i] / rows_), 0.0);
      }
    }
    run(ChannelPass::kOutputs, x, nullptr, {mean, variance, gamma, beta}, nullptr, nullptr, y);
  }

  // With `r = 1 / sqrt(variance + epsilon)`, the mean and the variance take from each gradient `g`
  // its average, and `(x - mean) r^2` times the average of `g (x - mean)`. `by_addend` may be null.
  void backward(const float* x, const float* dy, const Channels& given, float* dx, float* by_gamma,
                float* by_beta, float* by_addend) const {
    const auto [first, second] = summed(ChannelPass::kGradientSums, x, dy, given, by_addend);
    for (Index i = 0; i < draws_ * channels_; ++i)
      by_beta[i] = first[i], by_gamma[i] = second[i] * inverse_deviation(given, i);
    const float share = measures_ && rows_ ? 1.0 / rows_ : 0;
    auto average = repeated([&](Index i) { return share * by_beta[i]; });
    auto slope =
        repeated([&](Index i) { return share * by_gamma[i] * inverse_deviation(given, i); });
    run(ChannelPass::kInputGradient, x, dy, given, average.data(), slope.data(), dx);
  }

 private:
  const Index draws_, rows_, channels_, period_, part_, parts_;
  const bool measures_;
  const float epsilon_;
  const Ending ending_;
  const InstructionSet* const set_;
  const Index threads_;

  float inverse_deviation(const Channels& given, Index i) const {
    return measures_ ? 1 / std::sqrt(given.variance[i] + epsilon_) : 1;
  }

  // `value(i)` of each draw's channels, over a whole period.
  template <typename Value>
  std::vector<float> repeated(Value value) const {
    std::vector<float> values(draws_ * period_);
    for (Index draw = 0; draw < draws_; ++draw)
      for (Index c = 0, i = draw * period_; c < period_; ++c, ++i)
        values[i] = c < channels_ ? value(draw * channels_ + c) : values[i - channels_];
    return values;
  }

  // `first` and `second` hold a period for each draw; for each of its parts too, if the pass sums.
  void run(ChannelPass pass, const float* x, const float* dy, const Channels& given, float* first,
           float* second, float* target) const {
    const auto mean = repeated([&](Index i) { return given.mean[i]; });
    const auto bias = repeated([&](Index i) { return given.beta[i]; });
    const auto factor =
        repeated([&](Index i) { return given.gamma[i] * inverse_deviation(given, i); });
    Helpers::run(draws_ * parts_, threads_, [&](Tasks tasks) {
      for (Index task; tasks.next(task);) {
        const Index draw = task / parts_, own = draw * period_, before = task % parts_ * part_;
        const Index start = draw * rows_ * channels_ + before;
        const Index of_sums = pass == ChannelPass::kInputGradient ? own : task * period_;
        Ending ending = ending_;
        ending.factor = &factor[own], ending.bias = &bias[own],
        ending.addend = moved(ending.addend, start);
        const ChannelRun stretch{std::min(part_, rows_ * channels_ - before),
                                 period_,
                                 x + start,
                                 moved(dy, start),
                                 &mean[own],
                                 ending};
        set_->channel_pass(pass, stretch, moved(first, of_sums), moved(second, of_sums),
                           moved(target, start));
      }
    });
  }

  // Both sums of a pass, for each channel of each draw.
  std::array<std::vector<double>, 2> summed(ChannelPass pass, const float* x, const float* dy,
                                            const Channels& given, float* target) const {
    const Index size = draws_ * parts_ * period_;
    std::vector<float> sums(2 * size);
    run(pass, x, dy, given, sums.data(), sums.data() + size, target);
    std::array<std::vector<double>, 2> totals;
    const float* next = sums.data();
    for (std::vector<double>& total : totals) {
      total.resize(draws_ * channels_);
      for (Index draw = 0; draw < draws_; ++draw)
        for (Index row = 0; row < parts_ * period_ / channels_; ++row)
          for (Index c = 0; c < channels_; ++c) total[draw * channels_ + c] += *next++;
    }
    return totals;
  }
};

}  // namespace bayesconv
