// The forward pass and both gradients under a batch of kernels. Nothing here knows TensorFlow.

#pragma once

#include <memory>

#include "instructions.h"

namespace bayesconv {

// Multiply-adds that are worth waking one more thread for.
constexpr double kWorkPerThread = 2e6;

// One thread's buffers, and the rows of its last block, which most blocks share.
class Workspace {
 public:
  const Floats buffer, spare;
  Rows rows;

  Workspace(const Sweep& s, const Shape& spare_shape)
      : buffer({s.buffer_size}), spare(spare_shape) {}

  void load(const Routines& routines, const Sweep& s, const Block& b, const float* source) {
    routines.load(s, b, source, buffer.get());
    const Sizes sizes{b.examples, s.outputs_of(b)};
    if (sizes != listed_) s.list_rows(b, rows), listed_ = sizes;
  }

 private:
  using Sizes = std::pair<Index, std::array<Triple, 2>>;
  Sizes listed_{};
};

class Convolution {
 public:
  const Geometry g;

  Convolution(const Settings& settings, const Shape& x_shape, const Shape& kernel_shape)
      : g(resolve(settings, x_shape, kernel_shape)),
        set_(filled_set(settings.lanes, settings.lanes)),
        matrices_(g.kernels * g.groups),
        ending_{nullptr,
                nullptr,
                nullptr,
                {settings.relu ? 0 : -kInfinity, settings.ceiling},
                settings.pools_first || !g.is_pooled(),
                settings.adds_last},
        x_count_(count_of(x_shape)),
        y_count_(count_of(g.y_shape)),
        kernel_count_(count_of(kernel_shape)) {
    const double work = 1.0 * y_count_ * g.in * g.filter[0] * g.filter[1] * g.filter[2];
    const double waste =
        std::max(1.0, 0.5 * settings.lanes / g.out) * g.pool[0] * g.pool[1] * g.pool[2];
    threads_ = std::clamp<double>(work * waste / kWorkPerThread, 1, settings.threads);
  }

  // The last three make the `Ending`, and may be null.
  void forward(const float* x, const float* kernel, float* y, const float* bias = nullptr,
               const float* factor = nullptr, const float* addend = nullptr) const {
    require(!addend || !g.is_pooled(), "An `addend` takes no `pool`",
            {g.pool[0], g.pool[1], g.pool[2]});
    if (!y_count_) return;
    Ending ending = ending_;
    ending.factor = factor, ending.bias = bias, ending.addend = addend;
    if (Pointwise::serves(g, set_->vectors))
      return run(Pointwise(g, set_->vectors), x, kernel, ending, y);
    run({forward_lines()}, Result::kOutput, x, kernel, ending, y);
  }

  // Refuses what the two gradients do not serve.
  void check_gradient(const Shape& shape, bool is_of_input) const {
    const bool clips = ending_.range.floor > -kInfinity || ending_.range.ceiling < kInfinity;
    require(!clips && !g.is_pooled(), "A gradient takes no `relu`, `ceiling` or `pool`",
            {clips, g.pool[0], g.pool[1], g.pool[2]});
    require(shape == g.y_shape, "The gradient must have the shape of the forward output", shape);
    require(!(is_of_input && g.shares_input), "`input_shape` must have the kernel's batch size",
            {g.kernels});
  }

  void input_gradient(const float* kernel, const float* dy, float* dx) const {
    if (!x_count_) return;
    std::vector<Lines> phases;
    for (Index d = 0; d < std::min(g.stride[0], g.input[0]); ++d)
      for (Index h = 0; h < std::min(g.stride[1], g.input[1]); ++h)
        for (Index w = 0; w < std::min(g.stride[2], g.input[2]); ++w)
          phases.push_back(
              {backward_line(g, 0, d), backward_line(g, 1, h), backward_line(g, 2, w)});
    run(phases, Result::kInputGradient, dy, kernel, ending_, dx);
  }

  // Each matrix is summed in fixed parts and in a fixed order, so the result is repeatable.
  void filter_gradient(const float* x, const float* dy, float* dw) const {
    const auto tiles =
        y_count_ && x_count_
            ? Tiles::chosen(g, forward_lines(), Result::kFilterGradient, set_->vectors, threads_)
            : std::nullopt;
    if (tiles) return filter_gradient(*tiles, x, dy, dw);
    std::fill_n(dw, kernel_count_, 0.f);
    if (!y_count_) return;
    if (Depthwise::serves(g))
      return filter_gradient(Depthwise(g, forward_lines(), Result::kFilterGradient), x, dy, dw);
    filter_gradient(Sweep(g, forward_lines(), Result::kFilterGradient, set_->vectors, threads_), x,
                    dy, dw);
  }

 private:
  const InstructionSet* const set_;
  const Index matrices_;
  const Ending ending_;
  const Index x_count_, y_count_, kernel_count_;
  Index threads_;

  Lines forward_lines() const {
    return {forward_line(g, 0), forward_line(g, 1), forward_line(g, 2)};
  }

  void filter_gradient(const Tiles& s, const float* x, const float* dy, float* dw) const {
    const Floats others({s.parts - 1, kernel_count_});
    std::vector<float*> parts{dw};
    for (Index part = 1; part < s.parts; ++part)
      parts.push_back(others.get() + (part - 1) * kernel_count_);
    Helpers::run(s.shares(), threads_,
                 [&](Tasks tasks) { set_->tile_products(s, tasks, x, dy, parts.data()); });
    for (Index part = 1; part < s.parts; ++part)
      set_->scaled(parts[part], nullptr, dw, kernel_count_, dw);
  }

  void filter_gradient(const Sweep& s, const float* x, const float* dy, float* dw) const {
    const Routines routines = set_->routines(s);
    const Index blocks = s.blocks(), height = divide_up(s.steps.size(), kAtOnce) * kAtOnce;
    // Each part has sums of its own to clear and to add up, which takes some hundred cells to
    // repay.
    const Index cells = matrices_ * g.examples * s.cells[0] * s.cells[1] * s.cells[2];
    const Index wanted = std::clamp(cells / 512, threads_, 4 * threads_);
    const Index parts = threads_ == 1 ? 1 : std::min(blocks, divide_up(wanted, matrices_));
    const Index size = height * s.width;
    const Floats kept({parts > 1 ? matrices_ * parts : 0, height, s.width});
    auto add = [&](Index matrix, const float* sums) {
      s.weights(matrix, height, [&](Index packed, Index place, Index count) {
        for (Index i = 0; i < count; ++i) dw[place + i] += sums[packed + i * s.depth];
      });
    };
    Helpers::run(matrices_ * parts, threads_, [&](Tasks tasks) {
      Workspace space(s, {kChunk, s.whole_panel() + s.row_size()});
      const Floats own({parts == 1, height, s.width});
      for (Index task; tasks.next(task);) {
        const Index matrix = task / parts, part = task % parts;
        float* sums = parts == 1 ? own.get() : kept.get() + task * size;
        std::fill_n(sums, size, 0.f);
        for (Index i = blocks * part / parts; i < blocks * (part + 1) / parts; ++i) {
          const Block b = s.block_at(matrix, i);
          space.load(routines, s, b, x);
          routines.filter_gradient(s, space.rows, space.buffer.get(), dy + s.target_of(b), height,
                                   space.spare.get(), sums, ahead(s, matrix, i + 1, x));
        }
        if (parts == 1) add(matrix, sums);
      }
    });
    for (Index matrix = 0; parts > 1 && matrix < matrices_; ++matrix) {
      float* const total = kept.get() + matrix * parts * size;
      for (Index part = 1; part < parts; ++part)
        set_->scaled(total + part * size, nullptr, total, size, total);
      add(matrix, total);
    }
  }

  void filter_gradient(const Depthwise& s, const float* x, const float* dy, float* dw) const {
    const InstructionSet* const set = filled_set(set_->vectors.lanes, g.groups);
    // Parts of a bounded length also keep the rounding of the sums small.
    const Index wanted = std::max(divide_up(4 * threads_, g.kernels), s.count() / 512);
    const Index parts = std::min(s.count(), wanted);
    std::vector<float> sums(count_of({g.kernels, parts, s.size}));
    Helpers::run(g.kernels * parts, threads_, [&](Tasks tasks) {
      DepthwiseLine line;
      for (Index task; tasks.next(task);)
        for (Index part = task % parts, i = s.count() * part / parts;
             i < s.count() * (part + 1) / parts; ++i) {
          s.find(task / parts, s.line_at(i), line);
          set->depthwise_filter_gradient(s, line, x, dy, &sums[task * s.size]);
        }
    });
    for (Index task = 0; task < g.kernels * parts; ++task)
      for (Index i = 0; i < s.size; ++i) dw[task / parts * s.size + i] += sums[task * s.size + i];
  }

  void run(const Pointwise& s, const float* x, const float* kernel, const Ending& ending,
           float* y) const {
    std::vector<std::int32_t> steps(g.in);
    std::iota(steps.begin(), steps.end(), 0);
    Helpers::run(s.count(), threads_, [&](Tasks tasks) {
      const Floats panel({s.panel_size()});
      for (Index task; tasks.next(task);)
        set_->pointwise_forward(s, s.piece(task), x, kernel, ending, steps.data(), panel.get(), y);
    });
  }

  void run(const std::vector<Lines>& phases, Result result, const float* source,
           const float* kernel, const Ending& ending, float* target) const {
    if (Depthwise::serves(g)) {
      std::vector<Depthwise> each;
      for (const Lines& lines : phases) each.emplace_back(g, lines, result);
      return run(each, source, kernel, ending, target);
    }
    if (const auto s = Tiles::chosen(g, phases[0], result, set_->vectors, threads_))
      return Helpers::run(s->shares(), threads_, [&](Tasks tasks) {
        set_->tile_sums(*s, tasks, source, kernel, ending, target);
      });
    for (const Lines& lines : phases)
      run(Sweep(g, lines, result, set_->vectors, threads_), source, kernel, ending, target);
  }

  // A task takes the same line of every phase, since those read the same source. The first phase
  // has the most.
  void run(const std::vector<Depthwise>& phases, const float* source, const float* kernel,
           const Ending& ending, float* target) const {
    const InstructionSet* const set = filled_set(set_->vectors.lanes, g.groups);
    const Depthwise& first = phases[0];
    // The lines are taken in the order in which they lie in memory.
    const bool is_interleaved = first.target.axis[2] > g.groups;
    Helpers::run(g.kernels * first.count(), threads_, [&](Tasks tasks) {
      DepthwiseLine line;
      for (Index task; tasks.next(task);) {
        const Index own = is_interleaved ? task % g.kernels : task / first.count();
        const Triple at = first.line_at(is_interleaved ? task / g.kernels : task % first.count());
        for (const Depthwise& s : phases)
          if (s.find(own, at, line))
            set->depthwise_forward(s, line, source, kernel, ending, target);
      }
    });
  }

  // The source of a block, if there is such a block and it lies in one piece.
  Stretch ahead(const Sweep& s, Index matrix, Index index, const float* source,
                bool of_all = false) const {
    if (index == s.blocks()) ++matrix, index = 0;
    if (matrix == matrices_ || !(of_all || s.source.axis[2] == s.in)) return {source, 0};
    const Block b = s.block_at(matrix, index);
    Triple low, high;
    for (int a = 0; a < 3; ++a) {
      const Index start = s.source_start(b, a);
      low[a] = std::max<Index>(start, 0),
      high[a] = std::min(start + s.extent(a, b.cells[a]), s.lines[a].size) - 1;
      if (high[a] < low[a]) return {source, 0};
    }
    const Index first = place_in(s.source, low);
    const Index count = (b.examples - 1) * s.source.example + place_in(s.source, high) - first;
    const bool is_one_piece = count <= s.buffer_size * (of_all ? matrices_ : 1);
    return {source + b.kernel * s.source.kernel + b.example * s.source.example + first,
            count * is_one_piece};
  }

  void pack(const Sweep& s, Index matrix, const float* kernel, const Ending& ending,
            float* packed) const {
    const Index depth = s.depth, step = s.out_step, height = s.steps.size();
    if (s.is_in_order) {
      set_->routines(s).pack_in_order(s, kernel + s.start_of(matrix), packed);
    } else {
      std::fill_n(packed, height * s.width, 0.f);
      s.weights(matrix, height, [&](Index to, Index from, Index count) {
#pragma GCC unroll 4
        for (Index i = 0; i < count; ++i) packed[to + i * depth] = kernel[from + i * step];
      });
    }
    float* biases = packed + height * s.width;
    float* factors = std::fill_n(biases, s.row_size(), 0.f);
    std::fill_n(factors, s.row_size(), 1.f);
    for (Index column = 0; column < s.together * s.out; column += s.out) {
      if (ending.bias) std::copy_n(ending.bias + matrix * s.out, s.out, biases + column);
      if (ending.factor) std::copy_n(ending.factor + matrix * s.out, s.out, factors + column);
    }
  }

  void run(const Sweep& s, const float* source, const float* kernel, const Ending& ending,
           float* target) const {
    const Routines routines = set_->routines(s);
    const Index blocks = s.blocks(), size = s.steps.size() * s.width + 2 * s.row_size();
    // Where the kernels' outputs share cache lines, a task takes one block under all of them, so
    // all are packed and kept. Else it takes one matrix's block, and packs that matrix if it is
    // new.
    const bool is_interleaved = s.target.axis[2] > s.out && blocks >= 2 * threads_;
    const Index held = is_interleaved ? matrices_ : 1;
    Helpers::run(blocks * matrices_ / held, threads_, [&](Tasks tasks) {
      Workspace space(s, {s.chunk() * s.window, s.row_size()});
      const Floats packed({held, size});
      for (Index task, last = -1; tasks.next(task); last = task / blocks) {
        const Stretch next = ahead(s, task / blocks, task % blocks + 1, source, held > 1);
        const Index share = next.count / held;
        for (Index i = 0, matrix = task / blocks; i < held; ++i, ++matrix) {
          if (task / blocks != last) pack(s, matrix, kernel, ending, packed.get() + i * size);
          const Block b = s.block_at(matrix, task % blocks);
          if (i == 0 || s.source.kernel || g.groups > 1) space.load(routines, s, b, source);
          Ending own = ending;
          own.addend = moved(ending.addend, s.target_of(b));
          routines.forward(s, space.rows, space.buffer.get(), packed.get() + i * size, own,
                           space.spare.get(), target + s.target_of(b),
                           {next.start + i * share, share});
        }
      }
    });
  }
};

}  // namespace bayesconv
