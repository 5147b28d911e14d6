// Compiles the routines once for each instruction set, and finds those that this processor has.

#pragma once

#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "channels.h"
#include "depthwise.h"
#include "pointwise.h"
#include "threads.h"
#include "tiles.h"
#include "windows.h"

namespace bayesconv {

// The rows that the filter's gradient sums at a time, which keeps them in the first cache.
constexpr Index kChunk = 96;
// The pairs of normal numbers that are made at a time, and the bits of a pair's angle.
constexpr int kPairs = 64, kAngleBits = 12;

// Floats that start on a cache line, and are not cleared.
class Floats {
 public:
  explicit Floats(const Shape& shape)
      : data_(static_cast<float*>(::operator new(4 * count_of(shape), kLine))) {}
  ~Floats() { ::operator delete(data_, kLine); }
  Floats(const Floats&) = delete;
  Floats& operator=(const Floats&) = delete;
  float* get() const { return data_; }

 private:
  static constexpr std::align_val_t kLine{64};
  float* const data_;
};

// Floats that will soon be read.
struct Stretch {
  const float* start;
  Index count;
};

struct Routines {
  void (*pack_in_order)(const Sweep&, const float*, float*);
  void (*load)(const Sweep&, const Block&, const float*, float*);
  void (*forward)(const Sweep&, const Rows&, const float*, const float*, Ending, float*, float*,
                  Stretch);
  void (*filter_gradient)(const Sweep&, const Rows&, const float*, const float*, Index, float*,
                          float*, Stretch);
};

struct InstructionSet {
  Vectors vectors;
  Routines (*routines)(const Sweep&);
  void (*tile_sums)(const Tiles&, Tasks, const float*, const float*, const Ending&, float*);
  void (*tile_products)(const Tiles&, Tasks, const float*, const float*, float* const*);
  void (*pointwise_forward)(const Pointwise&, Piece, const float*, const float*, Ending,
                            const std::int32_t*, float*, float*);
  void (*depthwise_forward)(const Depthwise&, DepthwiseLine&, const float*, const float*,
                            const Ending&, float*);
  void (*depthwise_filter_gradient)(const Depthwise&, const DepthwiseLine&, const float*,
                                    const float*, float*);
  void (*window_run)(Between, const Windows&, const WindowRun&, const float*, float*, float*);
  void (*channel_pass)(ChannelPass, const ChannelRun&, float*, float*, float*);
  void (*normal_numbers)(std::uint64_t, std::uint64_t, const float*, float*, float*);
  void (*scaled)(const float*, const float*, const float*, Index, float*);
};

// Each set has as many vectors in a panel as its registers allow. `repeat_wide` fills a vector with
// copies of `N` floats, and `load_some` and `store_some` move fewer than a whole one.

// NEON on a 64-bit ARM, and SSE2 on an x86.
namespace baseline {
#define TARGET
#ifdef __aarch64__
constexpr int kLanes = 4, kPanel = 4;
#else
constexpr int kLanes = 4, kPanel = 2;
#endif
template <int N>
void repeat_wide(const float*);
typedef float Four __attribute__((vector_size(16)));
inline Four load_some(const float* from, Index count) {
  return Four{from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0};
}
inline void store_some(float* to, Four values, Index count) {
  for (int i = 0; i < 3; ++i)
    if (i < count) to[i] = values[i];
}
#include "passes.inc"
#undef TARGET
}  // namespace baseline

#ifdef __x86_64__
namespace avx2 {
#define TARGET __attribute__((target("avx2,fma")))
constexpr int kLanes = 8, kPanel = 2;
template <int N>
TARGET inline __m256 repeat_wide(const float* from) {
  return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(from));
}
TARGET inline __m256i first_lanes(Index count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
TARGET inline __m256 load_some(const float* from, Index count) {
  return _mm256_maskload_ps(from, first_lanes(count));
}
// AMD's processors take long over a masked store.
TARGET inline void store_some(float* to, __m256 values, Index count) {
  __m128 rest = _mm256_castps256_ps128(values);
  if (count & 4) _mm_storeu_ps(to, rest), to += 4, rest = _mm256_extractf128_ps(values, 1);
  if (count & 2)
    _mm_storel_pi(reinterpret_cast<__m64*>(to), rest), to += 2, rest = _mm_movehl_ps(rest, rest);
  if (count & 1) _mm_store_ss(to, rest);
}
#include "passes.inc"
#undef TARGET
}  // namespace avx2

namespace avx512 {
#define TARGET __attribute__((target("avx512f,avx2,fma")))
constexpr int kLanes = 16, kPanel = 4;
template <int N>
TARGET inline __m512 repeat_wide(const float* from) {
  if constexpr (N == 4) return _mm512_maskz_broadcast_f32x4(0xffff, _mm_loadu_ps(from));
  return _mm512_castpd_ps(
      _mm512_maskz_broadcast_f64x4(0xff, _mm256_castps_pd(_mm256_loadu_ps(from))));
}
TARGET inline __m512 load_some(const float* from, Index count) {
  return _mm512_maskz_loadu_ps((1 << count) - 1, from);
}
TARGET inline void store_some(float* to, __m512 values, Index count) {
  _mm512_mask_storeu_ps(to, (1 << count) - 1, values);
}
#include "passes.inc"
#undef TARGET
}  // namespace avx512
#endif

// The one for vectors of so many floats, or null if this processor has none.
inline const InstructionSet* instruction_set(Index lanes) {
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (lanes == 16 && has_avx2 && __builtin_cpu_supports("avx512f")) return &avx512::kSet;
  if (lanes == 8 && has_avx2) return &avx2::kSet;
#endif
  return lanes == 4 ? &baseline::kSet : nullptr;
}

// The widest one, up to these `lanes`, whose vectors so many channels fill; or else the narrowest.
inline const InstructionSet* filled_set(Index lanes, Index channels) {
  require(instruction_set(lanes), "`lanes` must be a width of this processor's vectors", {lanes});
  while (lanes > std::max<Index>(channels, 4)) lanes /= 2;
  return instruction_set(lanes);
}

}  // namespace bayesconv
