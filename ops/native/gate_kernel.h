// The SiLU gate of one row.
#pragma once

#include "arithmetic.h"

namespace jaxir {
namespace {

INLINE Floats silu(Floats x) {
  const Floats e = exp_negative(-magnitude(x));
  return x * (x < 0.f ? e : splat(1)) / (1.f + e);
}

void gate(const float* x, const float* up, int64_t size, float* out) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) store(out + i, silu(load<Floats>(x + i)) * load<Floats>(up + i));
  ROLLED for (; i < size; ++i) out[i] = silu(splat(x[i]))[0] * up[i];
}

}  // namespace
}  // namespace jaxir
