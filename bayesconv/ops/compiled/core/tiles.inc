// One thread's shares of each pass under Winograd's transform.

// Where a tile's first output goes, and how many outputs it has along each axis.
struct TilePlace {
  Index target;
  std::int32_t deep, high, wide;
};

// Pools the sums of some tiles and gives them their ending, for the `V` vectors from `first` on
// among all the kernels' channels. Of these lanes, `filled` exist. A tile's sums lie `apart`.
template <bool IsPooled, int V = kPanel>
TARGET void finish_tiles(const Tiles& s, const TilePlace* places, Index count, const float* sums,
                         Index apart, Index first, Index filled, Ending ending, float* target) {
  if constexpr (V > 1)
    if (filled <= (V - 1) * kLanes)
      return finish_tiles<IsPooled, V - 1>(s, places, count, sums, apart, first, filled, ending,
                                           target);
  const Triple pool = IsPooled ? s.g.pool : Triple{1, 1, 1};
  const Index line = s.across.outputs() * apart;
  const Index down = s.down.gap * s.target.axis[1], along = s.across.gap * s.target.axis[2];
  Affine affine[V];
#pragma GCC unroll 4
  for (int v = 0; v < V; ++v)
    affine[v] = Affine::of(ending, first + v * kLanes, filled - v * kLanes);
  for (Index row = 0; row < count; row += pool[0]) {
    const TilePlace tile = places[row];
    for (Index h = 0, start = tile.target; tile.deep > 0 && h < tile.high;
         h += pool[1], start += down)
      for (Index w = 0, place = start; w < tile.wide; w += pool[2], place += along) {
        const float* from = sums + row * V * kLanes + h * line + w * apart;
        // Where a window lacks a neighbour, the output itself stands in.
        const Index right = (pool[2] > 1 && w + 1 < tile.wide) * apart;
        const Index below = (pool[1] > 1 && h + 1 < tile.high) * line;
#pragma GCC unroll 4
        for (int v = 0; v < V; ++v, from += kLanes) {
          auto largest = [&, sign = affine[v].sign](const float* of) TARGET {
            return larger(larger(sign * at(of), sign * at(of + right)),
                          larger(sign * at(of + below), sign * at(of + below + right)));
          };
          Vector sum = IsPooled ? largest(from) : at(from);
          if (pool[0] > 1 && tile.deep > 1) sum = larger(sum, largest(from + V * kLanes));
          store_ended(sum * affine[v].factor + affine[v].bias, ending, place + v * kLanes,
                      v < V - 1 ? kLanes : filled - v * kLanes, target);
        }
      }
  }
}

// What the passes have in common: the points of a block of the source.
class TileBlock {
 protected:
  static constexpr Index kWidth = kPanel * kLanes;
  const Tiles& s;
  // The rows that a block can have, the floats between the points of its source, and those between
  // the points of a panel's columns.
  const Index most_rows, source_apart, panel_apart;
  const Floats source_points, panel_points;
  const std::vector<float> zeros;
  // Where each row begins among the source's points, and where each term lies from there.
  std::vector<std::int32_t> rows, steps;
  std::vector<TilePlace> places;

  explicit TileBlock(const Tiles& tiles)
      : s(tiles),
        most_rows(whole_vectors(s.block * s.stack, kAtOnce)),
        source_apart(odd_lines(s.block * s.slices * s.in + kLanes)),
        panel_apart(odd_lines(most_rows * kWidth)),
        source_points({s.points, source_apart}),
        panel_points({s.points, panel_apart}),
        zeros(std::max(s.in, kWidth)),
        rows(most_rows),
        steps(s.terms),
        interpolation_(axis_transform<Interpolation>(s.down.points),
                       axis_transform<Interpolation>(s.across.points)) {
    std::iota(steps.begin(), steps.end(), 0);
  }

  // Runs that lie an odd number of cache lines apart do not crowd one another out.
  static Index odd_lines(Index floats) { return (divide_up(floats, 16) | 1) * 16; }

  // The floats of a row of the panel that begins at this column.
  Index width_at(Index column) const {
    return std::min(kWidth, whole_vectors(s.out - column, kLanes));
  }

  template <template <int, int> class Kind>
  PlaneTransform of_taps() const {
    return {axis_transform<Kind>(s.down.points, s.down.taps),
            axis_transform<Kind>(s.across.points, s.across.taps)};
  }

  template <template <int, int> class Kind>
  PlaneTransform of_outputs() const {
    return {axis_transform<Kind>(s.down.points, s.down.outputs()),
            axis_transform<Kind>(s.across.points, s.across.outputs())};
  }

  // Calls `visit(place in a plain panel, place in the kernel)` for each row of a panel's weights.
  // A plain panel holds a matrix for each tap of the plane, `apart`, with `depth` rows interleaved.
  template <typename Visit>
  void weights(Index matrix, Index column, Index apart, Index depth, Visit visit) const {
    const Index width = width_at(column), first = s.start_of(matrix) + column * s.out_step;
    for (Index d = 0; d < s.g.filter[0]; ++d)
      for (Index h = 0; h < s.down.taps; ++h)
        for (Index w = 0; w < s.across.taps; ++w) {
          const Index tap = s.place_of(s.lines[0].taps[d], s.lines[1].taps[h], s.lines[2].taps[w]);
          for (Index c = 0; c < s.in; ++c)
            visit((h * s.across.taps + w) * apart + (d * s.in + c - (c & (depth - 1))) * width +
                      (c & (depth - 1)),
                  first + tap + c * s.in_step);
        }
  }

  // Transforms the source of the block that begins at this stack, and lists its rows.
  void load(const Share& share, Index first, const float* source, const float* target,
            const float* addend = nullptr) {
    const Index kernel = share.matrix / s.g.groups, group = share.matrix % s.g.groups;
    const Tiles::Cursor counts = s.counts();
    Tiles::Cursor cursor;
    for (Index a = 3, rest = first; a >= 0; rest /= counts[a--]) cursor[a] = rest % counts[a];
    places.clear();
    for (Index i = 0; i < std::min(s.block, share.end_stack - first); ++i) {
      const Index example = cursor[0];
      const Triple at{cursor[1] * s.stack, s.down.start(cursor[2]), s.across.start(cursor[3])};
      for (int a = 3; ++cursor[a] == counts[a] && a > 0; --a) cursor[a] = 0;
      const float* own =
          source + kernel * s.source.kernel + example * s.source.example + group * s.in;
      load_stack(own, at, source_points.get() + i * s.slices * s.in);
      const Index start = kernel * s.target.kernel + example * s.target.example + group * s.out;
      const Index high = s.down.outputs_from(at[1]), wide = s.across.outputs_from(at[2]);
      const Triple shift{s.g.pool[0] - 1, s.g.pool[1] - 1, s.g.pool[2] - 1};
      for (Index d = 0; d < s.stack; ++d) {
        rows[places.size()] = (i * s.slices + d) * s.in;
        const Triple pooled{(at[0] + d) >> shift[0], at[1] >> shift[1], at[2] >> shift[2]};
        places.push_back({start + place_in(s.target, pooled), std::int32_t(s.deep - at[0] - d),
                          std::int32_t(high), std::int32_t(wide)});
        for (const float* tensor : {target, addend})
          if (tensor && !s.g.is_pooled())
            fetch(tensor + share.first_column, places.back(), s.target,
                  share.end_column - share.first_column);
      }
      // The source of the next line of tiles, or of a signal's tiles a little further on.
      const Triple later{0, s.down.points > 1 ? s.down.reach() + s.down.gap : 0,
                         s.down.points > 1 ? 0 : 6 * s.across.reach()};
      for (Index d = 0; d < s.stack; ++d) {
        const Index place = place_in(s.source, {at[0] + d, at[1] + later[1], at[2] + later[2]});
        fetch(own, {place, 1, std::int32_t(s.down.outputs()), std::int32_t(wide)}, s.source, s.in);
      }
    }
    std::fill(rows.begin() + places.size(), rows.end(), 0);
  }

 private:
  PlaneTransform interpolation_;

  // Tiles are read and written in jumps, which the processor cannot foresee.
  void fetch(const float* tensor, TilePlace tile, const Layout& layout, Index channels) const {
    const Index down = s.down.gap * layout.axis[1], along = s.across.gap * layout.axis[2];
    const Index runs = along == channels ? 1 : tile.wide,
                run = along == channels ? tile.wide * along : channels;
    for (Index h = 0; h < tile.high; ++h)
      for (Index w = 0; w < runs; ++w) prefetch(tensor, tile.target + h * down + w * along, run);
  }

  // Each store may run a vector too far, which the next one mends.
  void load_stack(const float* example, const Triple& at, float* to) {
    // The offset of each entry along an axis, or a very negative one for padding.
    auto offset = [&](int a, Index i) {
      const Index position = at[a] + s.lines[a].taps[0].offset + i;
      const bool is_inside = 0 <= position && position < s.lines[a].size;
      return is_inside ? position * s.source.axis[a] : -4 * kMaxCount;
    };
    Index lines[kMostPoints], columns[kMostPoints];
    for (Index h = 0; h < s.down.points; ++h) lines[h] = offset(1, h * s.down.gap);
    for (Index w = 0; w < s.across.points; ++w) columns[w] = offset(2, w * s.across.gap);
    for (Index d = 0; d < s.slices; ++d, to += s.in) {
      const float *from[kMostInPlane], **next = from, *padding = zeros.data();
      for (Index w = 0, slice = offset(0, d); w < s.across.points; ++w)
        for (Index h = 0; h < s.down.points; ++h) {
          const Index place = slice + columns[w] + lines[h];
          *next++ = place < 0 ? padding : example + place;
        }
      interpolation_(from, s.in, to, source_apart);
    }
  }
};

// The outputs, or the input's gradient.
class TileSums : TileBlock {
 public:
  explicit TileSums(const Tiles& tiles) : TileBlock(tiles) {
    steps.resize(s.terms / depth_);
    for (std::int32_t& step : steps) step *= depth_;
  }

  void run(const Share& share, const float* source, const float* kernel, const Ending& ending,
           float* target) {
    const std::pair<Index, Index> wanted{share.matrix, share.first_column};
    if (std::exchange(packed_for_, wanted) != wanted) pack(share, kernel);
    for (Index first = share.first_stack; first < share.end_stack; first += s.block) {
      load(share, first, source, target, ending.addend);
      const float* panel = packed_.get();
      for (Index column = share.first_column; column < share.end_column; column += kWidth) {
        const Index width = width_at(column), count = places.size();
        for (Index point = 0; point < s.points; ++point, panel += apart_)
          (depth_ > 1 ? products<2> : products<1>)(width * depth_,
                                                   source_points.get() + point * source_apart,
                                                   rows.data(), count, steps, panel,
                                                   panel_points.get() + point * panel_apart, width);
        Ending own = ending;
        own.addend = moved(ending.addend, column);
        for (Index row = 0; row < count; row += kAtOnce) {
          summation_(panel_points.get() + row * width, panel_apart, kAtOnce * width, sums_.get(),
                     kSumsApart);
          finish_(s, &places[row], std::min<Index>(kAtOnce, count - row), sums_.get(), kSumsApart,
                  share.matrix * s.out + column, std::min(kWidth, s.out - column), own,
                  target + column);
        }
      }
    }
  }

 private:
  static constexpr Index kSumsApart = kAtOnce * kWidth + 16;
  // As in a `Sweep`, a step takes two terms where the columns fill only one vector.
  const Index depth_ = s.out <= kLanes && s.in % 2 == 0 ? 2 : 1;
  const Index apart_ = odd_lines(s.terms * width_at(0));
  const Floats plain_{{s.down.taps * s.across.taps, apart_}},
      packed_{{s.band / kWidth, s.points, apart_}};
  const Floats sums_{{s.points, kSumsApart}};
  std::pair<Index, Index> packed_for_{-1, -1};
  PlaneTransform evaluation_ = of_taps<Evaluation>(), summation_ = of_outputs<Summation>();
  decltype(&finish_tiles<true>) finish_ =
      s.g.is_pooled() ? finish_tiles<true> : finish_tiles<false>;

  TARGET void pack(const Share& share, const float* kernel) {
    float *const plain = plain_.get(), *panel = packed_.get();
    for (Index column = share.first_column; column < share.end_column; column += kWidth) {
      const Index width = width_at(column), filled = std::min(width, s.out - column),
                  step = s.out_step, depth = depth_;
      if (filled < width) clear(plain, s.down.taps * s.across.taps * apart_);
      weights(share.matrix, column, apart_, depth_, [&](Index to, Index from) TARGET {
        if (step == 1 && depth == 1) return copy(plain + to, kernel + from, filled);
#pragma GCC unroll 4
        for (Index i = 0; i < filled; ++i) plain[to + i * depth] = kernel[from + i * step];
      });
      evaluation_(plain, apart_, s.terms * width, panel, apart_);
      panel += s.points * apart_;
    }
  }
};

// The filter's gradient: at each point, the same product the other way round.
class TileProducts : TileBlock {
 public:
  explicit TileProducts(const Tiles& tiles) : TileBlock(tiles) {}

  // Stores this share's sums where its weights lie in `dw`.
  TARGET void run(const Share& share, const float* x, const float* dy, float* dw) {
    std::fill_n(totals_.get(), s.band / kWidth * s.points * apart_, 0.f);
    for (Index first = share.first_stack; first < share.end_stack; first += s.block) {
      load(share, first, x, dy);
      float* totals = totals_.get();
      for (Index column = share.first_column; column < share.end_column; column += kWidth) {
        const Index width = width_at(column);
        load_gradient(dy + column, width, std::min(width, s.out - column));
        for (Index point = 0; point < s.points; ++point, totals += apart_)
          add_products<1>(width, source_points.get() + point * source_apart, steps, rows.data(),
                          places.size(), panel_points.get() + point * panel_apart, totals, [] {});
      }
    }
    const float *totals = totals_.get(), *plain = plain_.get();
    for (Index column = share.first_column; column < share.end_column; column += kWidth) {
      const Index filled = std::min(kWidth, s.out - column);
      summation_(totals, apart_, s.terms * width_at(column), plain_.get(), apart_);
      weights(share.matrix, column, apart_, 1,
              [&](Index from, Index to) TARGET { copy(dw + to, plain + from, filled); });
      totals += s.points * apart_;
    }
  }

 private:
  const Index apart_ = odd_lines(whole_vectors(s.terms, kAtOnce) * width_at(0));
  const Floats plain_{{s.down.taps * s.across.taps, apart_}},
      totals_{{s.band / kWidth, s.points, apart_}};
  PlaneTransform evaluation_ = of_outputs<Evaluation>(), summation_ = of_taps<Summation>();

  void load_gradient(const float* dy, Index width, Index filled) {
    const Index down = s.down.gap * s.target.axis[1], along = s.across.gap * s.target.axis[2];
    const Index high = s.down.outputs(), wide = s.across.outputs();
    float* to = panel_points.get();
    for (const TilePlace tile : places) {
      const float *from[kMostInPlane], **next = from, *padding = zeros.data();
      for (Index w = 0; w < wide; ++w)
        for (Index h = 0, count = tile.deep > 0 && w < tile.wide ? tile.high : 0; h < high; ++h)
          *next++ = h < count ? dy + tile.target + h * down + w * along : padding;
      evaluation_(from, filled, to, panel_apart);
      to += width;
    }
  }
};

inline void tile_sums(const Tiles& s, Tasks tasks, const float* source, const float* kernel,
                      const Ending& ending, float* target) {
  TileSums pass(s);
  for (Index task; tasks.next(task);) pass.run(s.share(task), source, kernel, ending, target);
}

// Each of the `parts` has a whole gradient of its own.
inline void tile_products(const Tiles& s, Tasks tasks, const float* x, const float* dy,
                          float* const* parts) {
  TileProducts pass(s);
  for (Index task; tasks.next(task);) pass.run(s.share(task), x, dy, parts[s.share(task).part]);
}
