// Checks the shapes of one call, and works out where each number lies.

#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

namespace bayesconv {

using Index = std::int64_t;
using Shape = std::vector<Index>;
// One number for each of three spatial axes. A lower rank lacks the first ones.
using Triple = std::array<Index, 3>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The attributes of a convolution's op. `padding` is SAME, CAUSAL, or EXPLICIT with the `pads`
// before and after each axis. `batch_axis` is where the input and the output have the kernels'
// axis, or -1 for a lone kernel. `lanes` counts the floats in a vector. The rest make the `Ending`.
struct Settings {
  Shape strides, dilations, pads, pool;
  std::string padding;
  Index batch_axis, groups, threads, lanes;
  bool relu;
  float ceiling = kInfinity;
  bool pads_pool = false, pools_first = false, adds_last = false;
};

// What the forward pass clips its outputs to. NaN stays NaN.
struct Range {
  float floor, ceiling;
};

// An output is `factor * sum + bias + addend`, clipped and pooled. The first two hold a number for
// each channel of each kernel, and the addend lies as the output does. Any of the three may be
// null. The flags move the pooling before the factor, and the addend behind the clipping.
struct Ending {
  const float *factor, *bias, *addend;
  Range range;
  bool pools_first = true, adds_last = false;
};

// How many floats lie between neighbours along each axis of an input or output. Channels are last.
struct Layout {
  Index kernel, example;
  Triple axis;
};

struct Geometry {
  // `in` and `out` count the channels of one group.
  Index kernels, examples, groups, in, out;
  // `output` is before any pooling, and `pad` is what comes before the input.
  Triple input, output, filter, stride, dilation, pad;
  // The pooling's window, their number, and by how much the first begins before the outputs.
  Triple pool, windows, pool_pad;
  Layout x, y;
  Shape y_shape, bias_shape;
  bool shares_input;

  bool is_pooled() const { return pool != Triple{1, 1, 1}; }
};

// With sizes under the first limit and counts under the second, no sum or product overflows.
constexpr Index kMaxSize = (Index{1} << 31) - 1, kMaxCount = Index{1} << 56;
constexpr Index kLargestWindow = 64;

inline Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
inline Index whole_vectors(Index count, Index lanes) { return divide_up(count, lanes) * lanes; }

inline Index place_in(const Layout& layout, const Triple& at) {
  return at[0] * layout.axis[0] + at[1] * layout.axis[1] + at[2] * layout.axis[2];
}

// A place in an array that may be null.
template <typename T>
T* moved(T* array, Index by) {
  return array ? array + by : nullptr;
}

// The number of a pooling's windows along an axis, and the padding before the first.
inline std::pair<Index, Index> pooled(Index size, Index window, bool pads) {
  const Index count = pads ? divide_up(size, window) : size / window;
  return {count, std::max<Index>(count * window - size, 0) / 2};
}

inline std::string text(const Shape& shape) {
  std::string found;
  for (Index size : shape) found += (found.empty() ? "" : ", ") + std::to_string(size);
  return "[" + found + "]";
}

inline void require(bool holds, const char* rule, const Shape& received) {
  if (!holds) throw std::invalid_argument(rule + (". Received: " + text(received)));
}

inline bool all_within(const Shape& values, Index least) {
  return std::all_of(values.begin(), values.end(),
                     [=](Index value) { return least <= value && value <= kMaxSize; });
}

// The number of entries. Even an empty shape is refused if its other sizes are too large.
inline Index count_of(const Shape& shape) {
  require(all_within(shape, 0), "A shape's sizes must lie between 0 and 2^31 - 1", shape);
  Index count = 1;
  for (Index size : shape) {
    require(size <= kMaxCount / count, "A shape must have under 2^56 entries", shape);
    count *= std::max<Index>(size, 1);
  }
  return std::count(shape.begin(), shape.end(), 0) ? 0 : count;
}

inline void check_window(const Shape& pool, Index rank) {
  require(Index(pool.size()) == rank && all_within(pool, 1) && count_of(pool) <= kLargestWindow,
          "`pool` must hold a size for each spatial axis, with a product of at most 64", pool);
}

inline void check(const Settings& s) {
  const Index rank = s.strides.size();
  require(1 <= rank && rank <= 3 && all_within(s.strides, 1),
          "`strides` must hold 1 to 3 positive numbers", s.strides);
  require(s.dilations.size() == s.strides.size() && all_within(s.dilations, 1),
          "`dilations` must hold a positive number for each stride", s.dilations);
  require(Index(s.pads.size()) == (s.padding == "EXPLICIT" ? 2 * rank : 0) && all_within(s.pads, 0),
          "`pads` must hold two sizes for each stride, or none unless `padding` is EXPLICIT",
          s.pads);
  check_window(s.pool, rank);
  require((-1 <= s.batch_axis && s.batch_axis <= 1) || s.batch_axis == rank + 1,
          "`batch_axis` must be -1, 0, 1 or the last before the channels", {s.batch_axis});
  require(all_within({s.groups, s.threads}, 1), "`groups` and `threads` must be positive",
          {s.groups, s.threads});
}

// The axes of an input or output, apart from that of the kernels: examples, space and channels.
inline Shape without_batch(Shape values, Index batch_axis) {
  if (batch_axis >= 0) values.erase(values.begin() + batch_axis);
  return values;
}

inline Layout layout_of(const Shape& shape, Index batch_axis) {
  Shape steps(shape.size(), 1);
  for (Index a = shape.size() - 1; a > 0; --a) steps[a - 1] = steps[a] * shape[a];
  const Shape rest = without_batch(steps, batch_axis);
  Layout found{batch_axis >= 0 && shape[batch_axis] > 1 ? steps[batch_axis] : 0, rest[0], {}};
  std::copy_backward(rest.begin() + 1, rest.end() - 1, found.axis.end());
  return found;
}

// Throws `std::invalid_argument` for anything that the kernels could not safely run.
inline Geometry resolve(const Settings& s, const Shape& x_shape, const Shape& kernel_shape) {
  check(s);
  const Index rank = s.strides.size(), batched = s.batch_axis >= 0;
  for (const Shape& shape : {x_shape, kernel_shape}) {
    require(Index(shape.size()) == rank + 2 + batched,
            "The input and the kernel must have rank + 2 axes, and one more with a batch", shape);
    count_of(shape);
  }
  const Shape x = without_batch(x_shape, s.batch_axis);
  const Shape kernel(kernel_shape.begin() + batched, kernel_shape.end());
  require(all_within(kernel, 1), "The kernel must have no empty filter or channel axis", kernel);
  Geometry g{};
  g.kernels = batched ? kernel_shape[0] : 1;
  const Index inputs = batched ? x_shape[s.batch_axis] : 1;
  require(inputs == 1 || inputs == g.kernels, "The input's batch size must be 1 or the kernel's",
          {inputs, g.kernels});
  g.shares_input = inputs != g.kernels;
  g.examples = x[0], g.groups = s.groups, g.in = kernel[rank], g.out = kernel.back() / s.groups;
  require(x.back() == g.in * g.groups && kernel.back() % g.groups == 0,
          "The channels of the input and of the kernel must agree with the groups",
          {x.back(), kernel[rank], kernel.back(), g.groups});
  g.input = g.output = g.filter = g.stride = g.dilation = g.pool = g.windows = {1, 1, 1};
  g.y_shape = {g.examples};
  for (Index i = 0, a = 3 - rank; i < rank; ++i, ++a) {
    g.input[a] = x[1 + i], g.filter[a] = kernel[i], g.pool[a] = s.pool[i];
    g.stride[a] = s.strides[i], g.dilation[a] = s.dilations[i];
    const Index span = (g.filter[a] - 1) * g.dilation[a] + 1;
    require(span <= kMaxSize, "The dilated filter must be shorter than 2^31", {span});
    if (s.padding == "EXPLICIT") {
      const Index padded = s.pads[2 * i] + g.input[a] + s.pads[2 * i + 1];
      require(span <= padded, "The dilated filter must fit the padded input", {span, padded});
      g.pad[a] = s.pads[2 * i], g.output[a] = (padded - span) / g.stride[a] + 1;
    } else {
      g.output[a] = divide_up(g.input[a], g.stride[a]);
      const Index lacking = (g.output[a] - 1) * g.stride[a] + span - g.input[a];
      g.pad[a] = s.padding == "CAUSAL" ? span - 1 : std::max<Index>(lacking, 0) / 2;
    }
    std::tie(g.windows[a], g.pool_pad[a]) = pooled(g.output[a], g.pool[a], s.pads_pool);
    g.y_shape.push_back(g.windows[a]);
  }
  g.y_shape.push_back(kernel.back());
  g.bias_shape = {kernel.back()};
  if (batched) {
    g.y_shape.insert(g.y_shape.begin() + s.batch_axis, g.kernels);
    g.bias_shape.insert(g.bias_shape.begin(), g.kernels);
  }
  count_of(g.y_shape);
  g.x = layout_of(x_shape, s.batch_axis), g.y = layout_of(g.y_shape, s.batch_axis);
  return g;
}

}  // namespace bayesconv
