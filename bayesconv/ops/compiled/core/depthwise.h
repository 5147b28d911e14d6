// Lays out a depthwise convolution, in which each channel meets a filter of its own.
//
// That is no matrix product: a vector holds neighbouring channels, which never mix. The work is cut
// into lines of outputs along the last spatial axis, which read the source in place. A few rows of
// the filter stay in registers as they slide along a line, so each input is loaded once for them.

#pragma once

#include "sweep.h"

namespace bayesconv {

struct Span {
  Index start, end;
};

// One line of outputs, and the lines of the source that the filter's rows reach from it.
struct DepthwiseLine {
  struct Row {
    Index source, weights;
  };
  // The first output would read at `source`, which is `offset` positions into its line.
  struct Tap {
    Index source, offset, weights;
  };
  Index kernel, target;
  std::vector<Row> rows;
  // Every tap of those rows, once `Depthwise::list_taps` has run.
  std::vector<Tap> taps;
};

// One pass of the filters over a source, as a `Sweep` is.
class Depthwise {
 public:
  const Geometry g;
  const Lines lines;
  const Layout source, target;
  // The floats of one kernel.
  const Index size;
  // A *run* is so many taps along the last axis that read neighbouring positions. `weights_step`
  // floats lie between the weights of two, and `runs` holds the first tap of each.
  Index run = 1, weights_step = 0;
  std::vector<Line::Tap> runs;

  static bool serves(const Geometry& g) {
    return g.groups >= 4 && g.in == 1 && g.out == 1 && !g.is_pooled();
  }

  Depthwise(const Geometry& geometry, const Lines& along, Result result)
      : g(geometry),
        lines(along),
        source(result == Result::kInputGradient ? g.y : g.x),
        target(result == Result::kInputGradient ? g.x : g.y),
        size(g.filter[0] * g.filter[1] * g.filter[2] * g.groups),
        runs(lines[2].taps) {
    const Index count = runs.size(), step = lines[2].step;
    const bool has_routine =
        count == 3 || count == 5 ? step <= 2 : (count == 2 || count == 7) && step == 1;
    if (!has_routine || runs.back().offset - runs[0].offset >= count) return;
    run = count, weights_step = (runs[1].filter_index - runs[0].filter_index) * g.groups;
    runs.resize(1);
  }

  // The lines of outputs under one kernel.
  Index count() const { return g.examples * lines[0].count * lines[1].count; }

  // The example of a line, and its place along the first two spatial axes.
  Triple line_at(Index index) const {
    const Index plane = index / lines[1].count;
    return {plane / lines[0].count, plane % lines[0].count, index % lines[1].count};
  }

  // False if this pass has no such line.
  bool find(Index kernel, Triple at, DepthwiseLine& found) const {
    const auto [example, d, h] = at;
    if (d >= lines[0].count || h >= lines[1].count) return false;
    const Triple first{lines[0].first + d * lines[0].spacing, lines[1].first + h * lines[1].spacing,
                       lines[2].first};
    found.kernel = kernel;
    found.target = kernel * target.kernel + example * target.example + place_in(target, first);
    found.rows.clear();
    const Index start = kernel * source.kernel + example * source.example;
    for (const Line::Tap& deep : lines[0].taps)
      for (const Line::Tap& high : lines[1].taps) {
        const Index plane = d * lines[0].step + deep.offset, row = h * lines[1].step + high.offset;
        if (plane < 0 || plane >= lines[0].size || row < 0 || row >= lines[1].size) continue;
        const Index before = (deep.filter_index * g.filter[1] + high.filter_index) * g.filter[2];
        found.rows.push_back({start + place_in(source, {plane, row, 0}), before * g.groups});
      }
    return true;
  }

  void list_taps(DepthwiseLine& line) const {
    line.taps.clear();
    for (const DepthwiseLine::Row& row : line.rows)
      for (const Line::Tap& wide : lines[2].taps)
        line.taps.push_back({row.source + wide.offset * source.axis[2], wide.offset,
                             row.weights + wide.filter_index * g.groups});
  }
};

}  // namespace bayesconv
