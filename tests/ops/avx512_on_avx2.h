// Plain loops for the kernel's few AVX-512 intrinsics, with which `.ci/processors` runs that form
// on a processor that has only AVX2. The compiler splits all the other vectors in two.

#pragma once

#include <immintrin.h>

#define EMULATED __attribute__((target("avx2,fma"), always_inline)) inline

// The lanes in `mask` are read from `from`, which is repeated every `period` floats.
EMULATED __m512 masked_load(unsigned mask, const float* from, int period = 16) {
  __m512 values{};
  for (int i = 0; i < 16; ++i)
    if (mask >> i & 1) values[i] = from[i % period];
  return values;
}
EMULATED void masked_store(float* to, unsigned mask, __m512 values) {
  for (int i = 0; i < 16; ++i)
    if (mask >> i & 1) to[i] = values[i];
}
template <typename Narrow>
EMULATED __m512 repeated(Narrow values) {
  float floats[sizeof values / 4];
  __builtin_memcpy(floats, &values, sizeof values);
  return masked_load(0xffff, floats, sizeof values / 4);
}

#define _mm512_maskz_loadu_ps masked_load
#define _mm512_mask_storeu_ps masked_store
#define _mm512_maskz_broadcast_f32x4(all, values) repeated(values)
#define _mm512_maskz_broadcast_f64x4(all, values) repeated(values)
#define _mm512_castpd_ps(values) (values)
