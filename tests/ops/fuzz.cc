// Random geometries against plain loops, at every vector width. Meant to run under sanitizers.

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "convolution.h"
#include "normal.h"
#include "normalization.h"
#include "pooling.h"

using namespace bayesconv;
using Values = std::vector<float>;

std::mt19937 generator(0);

Index one_of(const Shape& choices) { return choices[generator() % choices.size()]; }

// Small whole numbers, so that a wrong sum is off by far more than any rounding.
Values random_values(const Shape& shape) {
  Values values(count_of(shape));
  for (float& value : values) value = static_cast<int>(generator() % 5) - 2;
  return values;
}

struct Case {
  Settings settings;
  Shape x, kernel;
};

Case random_case() {
  const bool is_depthwise = generator() % 5 == 0;
  const bool is_pointwise = !is_depthwise && generator() % 6 == 0;
  const Index rank = one_of({1, 2, 3});
  const Index groups = is_depthwise ? one_of({2, 4, 7, 16, 29, 57, 150}) : one_of({1, 1, 1, 2, 3});
  const char* paddings[] = {"EXPLICIT", "SAME", "CAUSAL"};
  Case c{{{},
          {},
          {},
          {},
          paddings[generator() % 3],
          one_of({-1, 0, 1, rank + 1}),
          groups,
          one_of({1, 3}),
          4,
          false},
         {one_of({0, 1, 1, 2, 2, 5})},
         {}};
  const bool is_unstrided = is_pointwise || generator() % 2;
  for (Index a = 0; a < rank; ++a) {
    c.settings.strides.push_back(is_unstrided ? 1 : one_of({1, 1, 1, 2, 2, 3, 5}));
    c.settings.dilations.push_back(one_of({1, 1, 1, 2, 3}));
    c.settings.pool.push_back(1);
    for (int end = 0; end < 2 && c.settings.padding == "EXPLICIT"; ++end)
      c.settings.pads.push_back(one_of({0, 0, 1, 4}));
    c.x.push_back(generator() % (rank == 1   ? one_of({9, 99, 5000})
                                 : rank == 2 ? one_of({9, 50})
                                             : 11));
    c.kernel.push_back(
        is_pointwise ? 1 : one_of({1, 2, 3, 3, 3, 4, 5, is_depthwise || rank == 1 ? 7 : 5}));
  }
  c.kernel.push_back(
      is_depthwise ? 1 : one_of({1, 1, 2, 3, 8, 17, rank < 3 ? 32 : 4, rank < 3 ? 110 : 9}));
  c.x.push_back(c.kernel.back() * groups);
  c.kernel.push_back(is_depthwise
                         ? groups
                         : one_of({1, 2, 3, 6, 8, 16, 21, 33, 48, is_pointwise ? 83 : 8}) * groups);
  if (c.settings.batch_axis >= 0) {
    c.kernel.insert(c.kernel.begin(), one_of({0, 1, 2, 2, 3, 3}));
    c.x.insert(c.x.begin() + c.settings.batch_axis, one_of({1, c.kernel[0], c.kernel[0]}));
  }
  return c;
}

// Calls `visit(kernel, example, position, channel)` for each output.
template <typename Visit>
void outputs(const Geometry& g, Visit visit) {
  for (Index b = 0; b < g.kernels; ++b)
    for (Index n = 0; n < g.examples; ++n)
      for (Index d = 0; d < g.output[0]; ++d)
        for (Index h = 0; h < g.output[1]; ++h)
          for (Index w = 0; w < g.output[2]; ++w)
            for (Index o = 0; o < g.groups * g.out; ++o) visit(b, n, Triple{d, h, w}, o);
}

Index place(const Layout& layout, Index b, Index n, const Triple& at, Index channel) {
  return b * layout.kernel + n * layout.example + place_in(layout, at) + channel;
}

void expect(const Values& found, const Values& expected, const char* what, const Case& c) {
  auto is_close = [](float a, float b) { return std::abs(a - b) < 0.1; };
  if (std::equal(found.begin(), found.end(), expected.begin(), is_close)) return;
  std::printf("Wrong %s for %s and %s at %d lanes\n", what, text(c.x).c_str(),
              text(c.kernel).c_str(), int(c.settings.lanes));
  std::exit(1);
}

void compare(Case c) {
  const Geometry g = resolve(c.settings, c.x, c.kernel);
  const Values x = random_values(c.x), kernel = random_values(c.kernel);
  const Values dy = random_values(g.y_shape), bias = random_values(g.bias_shape);
  const Values factor = random_values(g.bias_shape);
  Settings fused = c.settings;
  fused.relu = true, fused.ceiling = one_of({6, 1000000});
  fused.pads_pool = generator() % 2, fused.pools_first = generator() % 2,
  fused.adds_last = generator() % 2;
  const bool is_pooled = generator() % 2;
  const Values addend = !is_pooled && generator() % 2 ? random_values(g.y_shape) : Values();
  if (is_pooled)
    for (Index& size : fused.pool) size = one_of({1, 2, 2, 2, 2, 3});
  const Geometry pooling = resolve(fused, c.x, c.kernel);
  Values y(dy.size()), dx(x.size()), dw(kernel.size()), pooled(count_of(pooling.y_shape));
  Values largest(pooled.size(), -kInfinity);
  const Index taps = g.filter[0] * g.filter[1] * g.filter[2], channels = g.groups * g.out;
  outputs(g, [&](Index b, Index n, Triple at, Index o) {
    const Index target = place(g.y, b, n, at, o);
    for (Index tap = 0; tap < taps; ++tap) {
      Triple from{tap / g.filter[2] / g.filter[1], tap / g.filter[2] % g.filter[1],
                  tap % g.filter[2]};
      bool is_inside = true;
      for (int a = 0; a < 3; ++a) {
        from[a] = at[a] * g.stride[a] + from[a] * g.dilation[a] - g.pad[a];
        is_inside &= 0 <= from[a] && from[a] < g.input[a];
      }
      for (Index i = 0; is_inside && i < g.in; ++i) {
        const Index source = place(g.x, b, n, from, o / g.out * g.in + i);
        const Index weight = ((b * taps + tap) * g.in + i) * channels + o;
        y[target] += x[source] * kernel[weight];
        dx[source] += dy[target] * kernel[weight];
        dw[weight] += dy[target] * x[source];
      }
    }
    for (int a = 0; a < 3; ++a)
      if ((at[a] = (at[a] + pooling.pool_pad[a]) / pooling.pool[a]) >= pooling.windows[a]) return;
    const Index window = place(pooling.y, b, n, at, o);
    const float own = factor[b * channels + o], added = addend.empty() ? 0 : addend[target];
    largest[window] = std::max(largest[window], y[target] * (fused.pools_first ? 1 : own));
    const float sum = largest[window] * (fused.pools_first ? own : 1) + bias[b * channels + o];
    pooled[window] =
        std::clamp(sum + !fused.adds_last * added, 0.f, fused.ceiling) + fused.adds_last * added;
  });
  for (Index lanes = 4; instruction_set(lanes); lanes *= 2) {
    c.settings.lanes = fused.lanes = lanes;
    const Convolution plain(c.settings, c.x, c.kernel);
    Values found(y.size(), NAN);
    plain.forward(x.data(), kernel.data(), found.data());
    expect(found, y, "output", c);
    found = Values(pooled.size(), NAN);
    Convolution(fused, c.x, c.kernel)
        .forward(x.data(), kernel.data(), found.data(), bias.data(), factor.data(),
                 addend.empty() ? nullptr : addend.data());
    expect(found, pooled, "fused output", c);
    found = Values(dw.size(), NAN);
    plain.filter_gradient(x.data(), dy.data(), found.data());
    expect(found, dw, "filter gradient", c);
    if (g.shares_input) continue;
    found = Values(dx.size(), NAN);
    plain.input_gradient(kernel.data(), dy.data(), found.data());
    expect(found, dx, "input gradient", c);
  }
}

// A draw's numbers depend on neither the other draws nor the vectors, and take a mean and a scale.
void compare_normal_numbers() {
  const Index size = generator() % one_of({9, 300, 70000}), count = one_of({0, 1, 3});
  const Index key = generator(), start = one_of({0, 5, Index{1} << 40});
  const Values mean = random_values({count, size}), scale = random_values({size});
  Values expected(count * size, NAN);
  for (Index i = 0; i < count; ++i)
    Normal(key, start + i, {1, size}).draw({}, {}, {1, 4}, expected.data() + i * size);
  for (Index i = 0; i < count * size; ++i) expected[i] = mean[i] + scale[i % size] * expected[i];
  for (Index lanes = 4; instruction_set(lanes); lanes *= 2) {
    Values found(count * size, NAN);
    Normal(key, start, {count, size})
        .draw({mean.data(), size}, {scale.data(), 0}, {3, lanes}, found.data());
    expect(found, expected, "normal numbers", {{}, {count, size}, {}});
  }
}

// A pooling's three passes agree with one another, at every width. TensorFlow's check their values.
void compare_poolings() {
  Shape shape{one_of({0, 1, 3})}, window;
  for (Index rank = one_of({1, 2, 3}), a = 0; a < rank; ++a)
    shape.push_back(generator() % (rank == 1 ? 2000 : 12)), window.push_back(one_of({1, 2, 3, 4}));
  shape.push_back(one_of({4, 7, 16, 37}));
  const Windows s(window, generator() % 2, shape);
  const Values x = random_values(shape);
  for (Index lanes = 4; instruction_set(lanes); lanes *= 2) {
    Values y(count_of(s.coarse_shape), NAN), choices = y, found = y, spread(x.size(), NAN);
    pool(Between::kMaximum, s, {3, lanes}, x.data(), choices.data(), y.data());
    pool(Between::kGather, s, {3, lanes}, x.data(), choices.data(), found.data());
    expect(found, y, "chosen entries", {{}, shape, window});
    pool(Between::kSpread, s, {3, lanes}, y.data(), choices.data(), spread.data());
    pool(Between::kGather, s, {3, lanes}, spread.data(), nullptr, found.data());
    expect(found, y, "sums of windows", {{}, shape, window});
  }
}

// Normalised outputs have a mean of `beta`, and a gradient that is even leaves none for the input.
void compare_normalizations() {
  const Index draws = one_of({1, 3}), rows = 2 + generator() % 3000,
              channels = one_of({1, 3, 8, 20, 77});
  const Values x = random_values({draws, rows, channels}), ones(x.size(), 1), zeros(x.size());
  const Values gamma = random_values({draws, channels}), beta = random_values({draws, channels});
  for (Index lanes = 4; instruction_set(lanes); lanes *= 2) {
    const Normalization s(draws, rows, channels, true, 1e-3,
                          {nullptr, nullptr, zeros.data(), {-kInfinity, kInfinity}}, {3, lanes});
    Values y(x.size(), NAN), dx = y, mean(beta.size(), NAN), variance = mean, average(beta.size());
    s.forward(x.data(), gamma.data(), beta.data(), mean.data(), variance.data(), y.data());
    for (Index i = 0; i < Index(y.size()); ++i)
      average[i / channels / rows * channels + i % channels] += y[i] / rows;
    expect(average, beta, "normalised means", {{}, {draws, rows, channels}, {}});
    Values by_gamma = mean, by_beta = mean;
    s.backward(x.data(), ones.data(), {mean.data(), variance.data(), gamma.data(), beta.data()},
               dx.data(), by_gamma.data(), by_beta.data(), y.data());
    expect(dx, zeros, "gradient of a normalisation", {{}, {draws, rows, channels}, {}});
  }
}

// Puts a wild number into one of the lists, or takes one out.
void spoil(Case& c) {
  Shape* lists[] = {&c.x, &c.kernel, &c.settings.strides, &c.settings.dilations, &c.settings.pads};
  Shape& list = *lists[generator() % 5];
  if (list.empty()) return list.push_back(1);
  if (generator() % 4 == 0) return list.pop_back();
  list[generator() % list.size()] = one_of({-1, 0, 7, kMaxSize, Index{1} << 62});
}

int main(int, char** arguments) {
  int compared = 0, refused = 0;
  for (int left = std::atoi(arguments[1]); left > 0; --left) {
    if (left % 20 == 0) compare_normal_numbers();
    if (left % 10 == 0) compare_poolings(), compare_normalizations();
    Case c = random_case();
    if (left % 3 == 0) spoil(c);
    try {
      const Geometry g = resolve(c.settings, c.x, c.kernel);
      const double products =
          1.0 * count_of(g.y_shape) * g.in * g.filter[0] * g.filter[1] * g.filter[2];
      if (products > 2e7 || count_of(c.x) > 1e7 || count_of(c.kernel) > 1e7 ||
          *std::max_element(g.output.begin(), g.output.end()) > 1e5)
        continue;
      compare(c), ++compared;
    } catch (const std::invalid_argument&) {
      ++refused;
    }
  }
  std::printf("%d %d\n", compared, refused);
}
