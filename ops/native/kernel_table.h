// Instantiates every kernel over the primitives that the including file has defined:
//
//   kFloatDepth, kInt8Vectors    how many vectors of weights fit in the registers
//   kDotTakesUnsignedBytes       whether `dot` takes 8-bit codes as they are stored, or signed
//   dot<Bits>(codes, x, sums)    sums[v] += each lane's codes[v][0 ..] times the bytes of x, exactly
//   fma, largest, total          a * b + c, and reductions over the lanes
//   load_halves, load_shorts, load_signed_bytes, store_bytes    widening loads and a narrowing store
#pragma once

#include "attention_kernel.h"
#include "linear_kernel.h"
#include "norm_kernel.h"

namespace jaxir {
namespace {

constexpr Kernels kernel_table(const char* name) {
  return {
      name,
      quantize,
      {nullptr, nullptr, nullptr, multiply_int8<Q8_0>, multiply_int8<Q4_0>, multiply_int8<Q4_1>,
       multiply_int8<Q5_0>, multiply_int8<Q5_1>, multiply_int8<Q4_K>, multiply_int8<Q5_K>,
       multiply_int8<Q6_K>},
      {multiply_float<FloatBlock<Format::F32>>, multiply_float<FloatBlock<Format::F16>>,
       multiply_float<FloatBlock<Format::BF16>>, multiply_float<Q8_0>, multiply_float<Q4_0>,
       multiply_float<Q4_1>, multiply_float<Q5_0>, multiply_float<Q5_1>, multiply_float<Q4_K>,
       multiply_float<Q5_K>, multiply_float<Q6_K>},
      {attend<CacheFormat::F32>, attend<CacheFormat::F16>, attend<CacheFormat::BF16>, attend<CacheFormat::Q8>,
       attend<CacheFormat::Q4>},
      norm,
  };
}

}  // namespace
}  // namespace jaxir
