// Winograd's three transforms: of the weights, of the source and of the products. See `sweep.h`.
// The filter's gradient takes the first and the last of them backwards, as their transposes.

// Turns a packed matrix of `Taps` lines into one matrix for each point.
template <int Taps>
TARGET void transform_weights(const Sweep& s, const float* plain, float* packed) {
  constexpr float near2 = kNear * kNear, far2 = kFar * kFar;
  const Index matrix = s.steps.size() * s.width;
  for (Index start = 0; start < s.width; start += kPanel * kLanes) {
    const Index own = s.panel_width(start), line = s.steps_in_line() * own;
    for (Index left = s.steps.size() * own; left > 0; left -= line, plain += (Taps - 1) * line)
      for (Index i = 0; i < line; i += kLanes, plain += kLanes, packed += kLanes) {
        Vector w[Taps];
#pragma GCC unroll 5
        for (int t = 0; t < Taps; ++t) w[t] = at(plain + t * line);
        put(packed, w[0] * (1 / (near2 * far2)));
        put(packed + 5 * matrix, w[Taps - 1]);
#pragma GCC unroll 2
        for (int pair = 0; pair < 2; ++pair) {
          const float z = pair ? kFar : kNear,
                      scale = (pair ? 0.5f : -0.5f) / (z * z * (far2 - near2));
          Vector even = w[Taps - 1], odd = w[Taps - 2];
          if constexpr (Taps == 5) even = even * (z * z) + w[2], odd = odd * (z * z) + w[1];
          even = (even * (z * z) + w[0]) * scale, odd *= z * scale;
          put(packed + (1 + 2 * pair) * matrix, even + odd);
          put(packed + (2 + 2 * pair) * matrix, even - odd);
        }
      }
  }
}

// From a matrix of `height` steps for each point, to the gradient by the packed matrix.
template <int Taps>
TARGET void transposed_weights(const Sweep& s, const float* sums, Index height, float* plain) {
  constexpr float near2 = kNear * kNear, far2 = kFar * kFar;
  const Index matrix = height * s.width;
  for (Index start = 0; start < s.width; start += kPanel * kLanes) {
    const Index own = s.panel_width(start), line = s.steps_in_line() * own;
    const float* from = sums + start * height;
    for (Index left = s.steps.size() * own; left > 0; left -= line, plain += (Taps - 1) * line)
      for (Index i = 0; i < line; i += kLanes, plain += kLanes, from += kLanes) {
        Vector w[Taps] = {at(from) * (1 / (near2 * far2))};
        w[Taps - 1] = at(from + 5 * matrix);
#pragma GCC unroll 2
        for (int pair = 0; pair < 2; ++pair) {
          const Vector a = at(from + (1 + 2 * pair) * matrix),
                       b = at(from + (2 + 2 * pair) * matrix);
          const float z = pair ? kFar : kNear;
          float scale = (pair ? 0.5f : -0.5f) / (z * z * (far2 - near2));
#pragma GCC unroll 5
          for (int t = 0; t < Taps; ++t, scale *= z) w[t] += scale * (t % 2 ? a - b : a + b);
        }
#pragma GCC unroll 5
        for (int t = 0; t < Taps; ++t) put(plain + t * line, w[t]);
      }
  }
}

// Six lines of the source, in place, to the six points.
TARGET inline void to_points(Vector (&x)[kPoints]) {
  constexpr float near2 = kNear * kNear, far2 = kFar * kFar;
  const Vector near_even = x[4] - far2 * x[2], near_odd = x[3] - far2 * x[1];
  const Vector far_even = x[4] - near2 * x[2], far_odd = x[3] - near2 * x[1];
  x[0] = near2 * far2 * x[0] + (x[4] - (near2 + far2) * x[2]);
  x[5] = near2 * far2 * x[1] + (x[5] - (near2 + far2) * x[3]);
  x[1] = near_even + kNear * near_odd, x[2] = near_even - kNear * near_odd;
  x[3] = far_even + kFar * far_odd, x[4] = far_even - kFar * far_odd;
}

// A tile's outputs from its products, which lie `apart`.
template <int Tile>
TARGET inline void from_points(const float* sums, Index apart, Vector (&y)[Tile]) {
  y[0] = at(sums);
  if constexpr (Tile > 1) {
    const Vector a = at(sums + apart), b = at(sums + 2 * apart);
    const Vector c = at(sums + 3 * apart), d = at(sums + 4 * apart);
    y[0] += (a + b) + (c + d);
    y[1] = kNear * (a - b) + kFar * (c - d);
    if constexpr (Tile == 4) {
      y[2] = kNear * kNear * (a + b) + kFar * kFar * (c + d);
      y[3] = kNear * kNear * kNear * (a - b) + kFar * kFar * kFar * (c - d);
    }
    y[Tile - 1] += at(sums + 5 * apart);
  }
}

// Stores the gradient by a tile's products, `apart`, from that by its outputs.
template <int Tile>
TARGET inline void transposed_points(const Vector (&y)[Tile], float* to, Index apart) {
  put(to, y[0]);
  if constexpr (Tile > 1) {
    put(to + 5 * apart, y[Tile - 1]);
#pragma GCC unroll 2
    for (int pair = 0; pair < 2; ++pair) {
      const float z = pair ? kFar : kNear;
      Vector even = y[0], odd = z * y[1];
      if constexpr (Tile == 4) even += z * z * y[2], odd += z * z * z * y[3];
      put(to + (1 + 2 * pair) * apart, even + odd);
      put(to + (2 + 2 * pair) * apart, even - odd);
    }
  }
}
