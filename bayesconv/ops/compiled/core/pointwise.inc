// One piece of a `Pointwise` product. `panel` has room for its weights, and `steps` counts from 0.
template <int V = kPanel>
TARGET void pointwise_forward(const Pointwise& s, Piece piece, const float* x, const float* kernel,
                              Ending ending, const std::int32_t* steps, float* panel, float* y) {
  const Index in = s.g.in, out = s.g.out, apart = s.g.x.axis[2], along = s.g.y.axis[2];
  if constexpr (V > 1)
    if (out - piece.first_column <= (V - 1) * kLanes)
      return pointwise_forward<V - 1>(s, piece, x, kernel, ending, steps, panel, y);
  // The last vector overlaps the one before it.
  Index columns[V];
  for (int v = 0; v < V; ++v) columns[v] = std::min(piece.first_column + v * kLanes, out - kLanes);
  kernel += piece.kernel * in * out;
  for (Index row = 0; row < in; ++row)
#pragma GCC unroll 4
    for (int v = 0; v < V; ++v)
      put(panel + (row * V + v) * kLanes, at(kernel + row * out + columns[v]));

  const Index next = piece.first_column + V * kLanes;
  const Index share = divide_up(in, divide_up(std::max<Index>(piece.rows, 1), kAtOnce));
  const Index end = piece.first_row + piece.rows;
  for (Index first = piece.first_row, fetched = next < out ? 0 : in; first < end;
       first += kAtOnce) {
    // Meanwhile, a share of the next panel's weights, which a draw reads for the first time.
    for (const Index last = std::min(fetched + share, in); fetched < last; ++fetched)
      prefetch(kernel, fetched * out + next, kPanel * kLanes);
    const Index count = std::min<Index>(kAtOnce, end - first);
    const Index target = piece.kernel * s.g.y.kernel + first * along;
    std::int32_t rows[kAtOnce];
#pragma GCC unroll 6
    for (int r = 0; r < kAtOnce; ++r) {
      rows[r] = r < count ? r * apart : 0;
      prefetch(y, target + (r + kAtOnce) * along + columns[0], V * kLanes);
    }
    Vector sums[kAtOnce][V];
    multiply<V, 1>(x + piece.kernel * s.g.x.kernel + first * apart, rows, steps, in, panel, sums);
    put_ended(sums, count, ending, piece.kernel * out, columns, target, along, y);
  }
}
