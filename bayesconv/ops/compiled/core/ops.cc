// Registers the ops through TensorFlow's C API, when the library is loaded.
//
// The API's functions are looked up in the TensorFlow that is already running. So the build needs
// none of its headers, and one binary serves every version.

#include <dlfcn.h>
#include <sys/mman.h>

#include "convolution.h"
#include "normal.h"
#include "normalization.h"
#include "pooling.h"

namespace bayesconv {
namespace {

// All of TensorFlow's objects are opaque, so one type stands for them.
using Handle = void*;
constexpr int kFloat = 1, kInvalidArgument = 3, kResourceExhausted = 8;

void* symbol(const char* name) {
#ifdef __APPLE__
  static const char* const kLibrary = "@rpath/libtensorflow_framework.2.dylib";
#else
  static const char* const kLibrary = "libtensorflow_framework.so.2";
#endif
  static void* const library = dlopen(kLibrary, RTLD_LAZY | RTLD_NOLOAD);
  return library ? dlsym(library, name) : nullptr;
}

const char* missing_function = nullptr;

template <typename Function>
Function* look_up(const char* name) {
  void* found = symbol(name);
  if (!found) missing_function = name;
  return reinterpret_cast<Function*>(found);
}

#define API(name, ...) auto* const name = look_up<__VA_ARGS__>(#name)
API(TF_NewStatus, Handle());
API(TF_DeleteStatus, void(Handle));
API(TF_SetStatus, void(Handle, int, const char*));
API(TF_GetCode, int(Handle));
API(TF_DeleteTensor, void(Handle));
API(TF_NumDims, int(Handle));
API(TF_Dim, Index(Handle, int));
API(TF_TensorData, void*(Handle));
API(TF_NumInputs, int(Handle));
API(TF_GetInput, void(Handle, int, Handle*, Handle));
API(TF_AllocateOutput, Handle(Handle, int, int, const Index*, int, std::size_t, Handle));
API(TF_OpKernelContext_Failure, void(Handle, Handle));
API(TF_OpKernelConstruction_Failure, void(Handle, Handle));
API(TF_OpKernelConstruction_GetAttrSize,
    void(Handle, const char*, std::int32_t*, std::int32_t*, Handle));
API(TF_OpKernelConstruction_GetAttrInt64, void(Handle, const char*, Index*, Handle));
API(TF_OpKernelConstruction_GetAttrInt64List, void(Handle, const char*, Index*, int, Handle));
API(TF_OpKernelConstruction_GetAttrFloat, void(Handle, const char*, float*, Handle));
API(TF_OpKernelConstruction_GetAttrBool, void(Handle, const char*, unsigned char*, Handle));
API(TF_OpKernelConstruction_GetAttrString, void(Handle, const char*, char*, std::size_t, Handle));
API(TF_NewOpDefinitionBuilder, Handle(const char*));
API(TF_OpDefinitionBuilderAddInput, void(Handle, const char*));
API(TF_OpDefinitionBuilderAddOutput, void(Handle, const char*));
API(TF_OpDefinitionBuilderAddAttr, void(Handle, const char*));
API(TF_OpDefinitionBuilderSetShapeInferenceFunction, void(Handle, void (*)(Handle, Handle)));
API(TF_ShapeInferenceContextSetUnknownShape, void(Handle, Handle));
API(TF_RegisterOpDefinition, void(Handle, Handle));
API(TF_NewKernelBuilder,
    Handle(const char*, const char*, void* (*)(Handle), void (*)(void*, Handle), void (*)(void*)));
API(TF_RegisterKernelBuilder, void(const char*, Handle, Handle));
#undef API

using Owned = std::unique_ptr<void, void (*)(Handle)>;

// A status of TensorFlow's, which throws `Failed` when a call has left an error in it.
class Status {
 public:
  struct Failed {};
  Handle get() const { return owned_.get(); }
  void check() const {
    if (TF_GetCode(get())) throw Failed();
  }

  // Runs `work`, and hands any error to `fail`, since no exception may reach TensorFlow.
  template <typename Work>
  void guard(Handle context, void (*fail)(Handle, Handle), Work work) const {
    try {
      return work();
    } catch (const Failed&) {
    } catch (const std::invalid_argument& error) {
      TF_SetStatus(get(), kInvalidArgument, error.what());
    } catch (const std::exception& error) {
      TF_SetStatus(get(), kResourceExhausted, error.what());
    }
    fail(context, get());
  }

 private:
  const Owned owned_{TF_NewStatus(), TF_DeleteStatus};
};

// Fresh memory comes a page at a time, which can take longer than the op. NumPy does the same.
void ask_for_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePage = 1 << 21;
  if (bytes >= 2 * kHugePage && std::align(kHugePage, kHugePage, start, bytes))
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

// The inputs and the outputs of one call.
class Call {
 public:
  Call(Handle context, const Status& status) : context_(context), status_(status) {
    for (int i = 0; i < TF_NumInputs(context); ++i) {
      Handle tensor = nullptr;
      TF_GetInput(context, i, &tensor, status.get());
      keep(tensor);
    }
  }

  Shape shape(int i) const {
    Shape found(TF_NumDims(tensors_[i].get()));
    for (std::size_t a = 0; a < found.size(); ++a) found[a] = TF_Dim(tensors_[i].get(), a);
    return found;
  }

  float* floats(int i) const { return static_cast<float*>(TF_TensorData(tensors_[i].get())); }

  // Null for an input of the shape [0]. Any other must have the shape `wanted`.
  float* optional(int i, const Shape& wanted, const char* rule) const {
    if (shape(i) == Shape{0}) return nullptr;
    require(shape(i) == wanted, rule, shape(i));
    return floats(i);
  }

  float* shaped(int i, const Shape& wanted) const {
    require(shape(i) == wanted, "An input's shape does not agree with the others", shape(i));
    return floats(i);
  }

  // The values of an input of `count` 64-bit integers.
  const Index* integers(int i, Index count) const {
    require(count_of(shape(i)) == count, "An input has the wrong number of integers", shape(i));
    return static_cast<Index*>(TF_TensorData(tensors_[i].get()));
  }

  // The values of an input that is itself a shape.
  Shape sizes(int i) const {
    const Shape own = shape(i);
    require(own.size() == 1 && own[0] <= 32, "A shape must be a vector of up to 32 sizes", own);
    const auto* values = static_cast<std::int32_t*>(TF_TensorData(tensors_[i].get()));
    return Shape(values, values + own[0]);
  }

  float* output(const Shape& shape, int index = 0) {
    keep(TF_AllocateOutput(context_, index, kFloat, shape.data(), shape.size(), 4 * count_of(shape),
                           status_.get()));
    float* const values = floats(tensors_.size() - 1);
    ask_for_huge_pages(values, 4 * count_of(shape));
    return values;
  }

 private:
  const Handle context_;
  const Status& status_;
  std::vector<Owned> tensors_;

  void keep(Handle tensor) {
    status_.check();
    tensors_.emplace_back(tensor, TF_DeleteTensor);
  }
};

void forward(const Settings& settings, Call& call) {
  const Convolution convolution(settings, call.shape(0), call.shape(1));
  const Geometry& g = convolution.g;
  const char* rule = "`bias` and `factor` must be empty, or have the kernel's batch and last sizes";
  const float *bias = call.optional(2, g.bias_shape, rule),
              *factor = call.optional(3, g.bias_shape, rule),
              *addend = call.optional(4, g.y_shape, "`addend` must be empty, or as the output");
  convolution.forward(call.floats(0), call.floats(1), call.output(g.y_shape), bias, factor, addend);
}

void input_gradient(const Settings& settings, Call& call) {
  const Convolution convolution(settings, call.sizes(0), call.shape(1));
  convolution.check_gradient(call.shape(2), true);
  convolution.input_gradient(call.floats(1), call.floats(2), call.output(call.sizes(0)));
}

void filter_gradient(const Settings& settings, Call& call) {
  const Convolution convolution(settings, call.shape(0), call.sizes(1));
  convolution.check_gradient(call.shape(2), false);
  convolution.filter_gradient(call.floats(0), call.floats(2), call.output(call.sizes(1)));
}

void normal(const Threads& threads, Call& call) {
  const Index* stream = call.integers(1, 2);
  const Normal numbers(*call.integers(0, 1) ^ stream[0], stream[1], call.sizes(2));
  const Normal::Operand mean = numbers.operand(call.floats(3), call.shape(3));
  const Normal::Operand scale = numbers.operand(call.floats(4), call.shape(4));
  numbers.draw(mean, scale, threads, call.output(call.sizes(2)));
}

struct Pooling {
  Shape pool;
  bool pads;
  Threads threads;
};

const char* const kChoices = "`choices` must be empty, or have the pooled shape";

void max_pool(const Pooling& settings, Call& call) {
  const Windows s(settings.pool, settings.pads, call.shape(0));
  pool(Between::kMaximum, s, settings.threads, call.floats(0), call.output(s.coarse_shape, 1),
       call.output(s.coarse_shape));
}

void gather(const Pooling& settings, Call& call) {
  const Windows s(settings.pool, settings.pads, call.shape(0));
  pool(Between::kGather, s, settings.threads, call.floats(0),
       call.optional(1, s.coarse_shape, kChoices), call.output(s.coarse_shape));
}

void spread(const Pooling& settings, Call& call) {
  const Windows s(settings.pool, settings.pads, call.sizes(2));
  pool(Between::kSpread, s, settings.threads, call.shaped(0, s.coarse_shape),
       call.optional(1, s.coarse_shape, kChoices), call.output(call.sizes(2)));
}

struct Normalizing {
  bool measures;
  float epsilon;
  Ending ending;
  Threads threads;
};

// For the inputs `x`, `gamma`, `beta` and `addend`, with which both ops begin.
Normalization normalization(Normalizing settings, const Call& call) {
  const Shape x = call.shape(0), each = call.shape(1);
  const bool agree = x.size() > 1 && each.size() == 2 && each[1] == x.back() && all_within(each, 1);
  require(agree && x[0] % each[0] == 0, "`gamma` must be [draws, channels], of the draws in `x`",
          each);
  call.shaped(2, each);
  settings.ending.addend = call.optional(3, x, "`addend` must be empty, or as the input");
  return {each[0],          count_of(x) / count_of(each),
          each[1],          settings.measures,
          settings.epsilon, settings.ending,
          settings.threads};
}

void normalize(const Normalizing& settings, Call& call) {
  normalization(settings, call)
      .forward(call.floats(0), call.floats(1), call.floats(2), call.output(call.shape(1), 1),
               call.output(call.shape(1), 2), call.output(call.shape(0)));
}

// An addend that comes last has the gradient of the output, and so gets none here.
void normalize_gradient(const Normalizing& settings, Call& call) {
  const Normalization pass = normalization(settings, call);
  const Shape x = call.shape(0), each = call.shape(1);
  const bool is_clipped = call.shape(3) == x && !settings.ending.adds_last;
  float* const by_addend = call.output(is_clipped ? x : Shape{0}, 3);
  pass.backward(call.floats(0), call.shaped(6, x),
                {call.shaped(4, each), call.shaped(5, each), call.floats(1), call.floats(2)},
                call.output(x), call.output(each, 1), call.output(each, 2),
                is_clipped ? by_addend : nullptr);
}

// Reads the attributes of one op.
struct Attributes {
  const Handle context;
  const Status& status;

  template <typename T>
  T value(void (*get)(Handle, const char*, T*, Handle), const char* name) const {
    T found{};
    get(context, name, &found, status.get());
    status.check();
    return found;
  }

  Index number(const char* name) const { return value(TF_OpKernelConstruction_GetAttrInt64, name); }

  bool flag(const char* name) const { return value(TF_OpKernelConstruction_GetAttrBool, name); }
  float real(const char* name) const { return value(TF_OpKernelConstruction_GetAttrFloat, name); }

  Shape list(const char* name) const {
    std::int32_t count = 0, bytes = 0;
    TF_OpKernelConstruction_GetAttrSize(context, name, &count, &bytes, status.get());
    status.check();
    Shape values(std::max(count, 0));
    TF_OpKernelConstruction_GetAttrInt64List(context, name, values.data(), values.size(),
                                             status.get());
    status.check();
    return values;
  }

  std::string word(const char* name) const {
    char found[16] = {};
    TF_OpKernelConstruction_GetAttrString(context, name, found, sizeof found - 1, status.get());
    status.check();
    return found;
  }

  void read(Threads& to) const { to = {number("threads"), number("lanes")}; }

  void read(Pooling& to) const {
    to.pool = list("pool"), to.pads = flag("pads_pool"), read(to.threads);
  }

  void read(Normalizing& to) const {
    to.measures = flag("measures"), to.epsilon = real("epsilon"), read(to.threads);
    to.ending.range = {flag("relu") ? 0 : -kInfinity, real("ceiling")};
    to.ending.adds_last = flag("adds_last");
  }

  void read(Settings& to) const {
    to = {list("strides"),     list("dilations"),    list("pads"),     list("pool"),
          word("padding"),     number("batch_axis"), number("groups"), number("threads"),
          number("lanes"),     flag("relu"),         real("ceiling"),  flag("pads_pool"),
          flag("pools_first"), flag("adds_last")};
  }
};

using Names = std::vector<const char*>;

// `State` holds the op's attributes, which include `threads` and `lanes`.
template <typename State, void (*run)(const State&, Call&)>
void define(const char* name, const Names& inputs, Names attributes,
            const Names& outputs = {"output: float"}) {
  const Handle op = TF_NewOpDefinitionBuilder(name);
  for (const char* input : inputs) TF_OpDefinitionBuilderAddInput(op, input);
  for (const char* output : outputs) TF_OpDefinitionBuilderAddOutput(op, output);
  attributes.insert(attributes.end(), {"threads: int", "lanes: int"});
  for (const char* attribute : attributes) TF_OpDefinitionBuilderAddAttr(op, attribute);
  // Python knows the static shape, and states it.
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op, TF_ShapeInferenceContextSetUnknownShape);
  const Status ignored;
  TF_RegisterOpDefinition(op, ignored.get());
  auto create = [](Handle context) -> void* {
    const Status status;
    State* const made = new State{};
    status.guard(context, TF_OpKernelConstruction_Failure,
                 [&] { Attributes{context, status}.read(*made); });
    return made;
  };
  auto compute = [](void* state, Handle context) {
    const Status status;
    status.guard(context, TF_OpKernelContext_Failure, [&] {
      Call call(context, status);
      run(*static_cast<const State*>(state), call);
    });
  };
  auto destroy = [](void* state) { delete static_cast<State*>(state); };
  TF_RegisterKernelBuilder(name, TF_NewKernelBuilder(name, "CPU", create, compute, destroy),
                           ignored.get());
}

const bool is_registered = [] {
  if (missing_function) return false;
  const Names settings{
      "strides: list(int)", "dilations: list(int)", "padding: {'EXPLICIT', 'SAME', 'CAUSAL'}",
      "pads: list(int)",    "batch_axis: int",      "groups: int",
      "relu: bool",         "pool: list(int)",      "ceiling: float",
      "pads_pool: bool",    "pools_first: bool",    "adds_last: bool"};
  define<Settings, forward>(
      "BayesconvForward",
      {"x: float", "kernel: float", "bias: float", "factor: float", "addend: float"}, settings);
  define<Settings, input_gradient>("BayesconvInputGradient",
                                   {"input_shape: int32", "kernel: float", "gradient: float"},
                                   settings);
  define<Settings, filter_gradient>(
      "BayesconvFilterGradient", {"x: float", "kernel_shape: int32", "gradient: float"}, settings);
  const Names pooling{"pool: list(int)", "pads_pool: bool"};
  define<Pooling, max_pool>("BayesconvMaxPool", {"x: float"}, pooling,
                            {"output: float", "choices: float"});
  define<Pooling, gather>("BayesconvGather", {"x: float", "choices: float"}, pooling);
  define<Pooling, spread>("BayesconvSpread", {"x: float", "choices: float", "shape: int32"},
                          pooling);
  const Names normalizing{"measures: bool", "epsilon: float", "relu: bool", "ceiling: float",
                          "adds_last: bool"};
  Names operands{"x: float", "gamma: float", "beta: float", "addend: float"};
  define<Normalizing, normalize>("BayesconvNormalize", operands, normalizing,
                                 {"output: float", "mean: float", "variance: float"});
  operands.insert(operands.end(), {"mean: float", "variance: float", "gradient: float"});
  define<Normalizing, normalize_gradient>(
      "BayesconvNormalizeGradient", operands, normalizing,
      {"by_x: float", "by_gamma: float", "by_beta: float", "by_addend: float"});
  define<Threads, normal>(
      "BayesconvNormal",
      {"seed: int64", "stream: int64", "shape: int32", "mean: float", "scale: float"}, {});
  return true;
}();

}  // namespace
}  // namespace bayesconv

// The most floats in a vector of this processor; 0 if TensorFlow lacks a function that is needed.
extern "C" __attribute__((visibility("default"))) int bayesconv_lanes() {
  int lanes = 16;
  while (!bayesconv::instruction_set(lanes)) lanes /= 2;
  return bayesconv::is_registered ? lanes : 0;
}
