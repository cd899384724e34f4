// RMS norm and layer norm of one row.
#pragma once

namespace jaxir {
namespace {

// The mean of term(x[i]); `term` takes a vector or a number.
template <class Term>
INLINE float mean(const float* x, int64_t size, Term term) {
  Floats sums = {};
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) sums += term(load<Floats>(x + i));
  float sum = total(sums);
  for (; i < size; ++i) sum += term(x[i]);
  return sum / size;
}

void norm(const Norm& op, int64_t row) {
  const int64_t width = op.width;
  const float *x = op.x + row * width, *gain = op.gain, *bias = op.bias;
  float* __restrict out = op.out + row * width;
  const float centre = bias ? mean(x, width, [](auto v) { return v; }) : 0;
  const float variance = mean(x, width, [=](auto v) { return (v - centre) * (v - centre); });
  const float scale = 1 / __builtin_sqrtf(variance + op.eps);
  for (int64_t i = 0; i < width; ++i) out[i] = (x[i] - centre) * scale * gain[i];
  if (!bias) return;
  for (int64_t i = 0; i < width; ++i) out[i] += bias[i];
}

}  // namespace
}  // namespace jaxir
