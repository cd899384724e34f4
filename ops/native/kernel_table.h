// Instantiates every kernel over the primitives that the including file has defined:
//
//   kFloatDepth, kInt8Vectors      how many vectors of weights fit in the registers
//   kInt8Rows                      and how many rows' sums fit beside them
//   kDotTakesUnsignedBytes         whether `dot` takes 8-bit codes as they are stored, or signed
//   kHasPanels                     whether it has `multiply_as_panel`, a loop of its own for many rows
//   kReadsStreams                  whether `multiply_streams` was measured to be faster with it
//   dot<Bits>(codes, x, at, sums)  sums[row][v] += each lane's codes[v] times x[row].codes[at ..], exactly
//   look_up(table, codes)          for each byte, that entry of a table of 16
//   gather(fetch)                  the word fetch(lane) in each lane
//   look_up_pairs<Size>(table, at) for each half of a lane, that entry of a table of Size, up to kMostPermuted
//   fma, largest, total            a * b + c, and reductions over the lanes
//   load_halves, load_shorts, load_signed_bytes, store_bytes    widening loads and a narrowing store
#pragma once

#include "attention_gradient_kernel.h"
#include "attention_kernel.h"
#include "codebook_blocks.h"
#include "delta_rule_kernel.h"
#include "gate_kernel.h"
#include "linear_kernel.h"
#include "low_rank_kernel.h"
#include "norm_kernel.h"
#include "streams_kernel.h"
#include "transposed_kernel.h"

namespace jaxir {
namespace {

template <class Block>
constexpr StreamKernel* streams() {
  if constexpr (kReadsStreams && kStreamsWell<Block>) return multiply_streams<Block>;
  return nullptr;
}

template <Format Kind>
constexpr TileKernels kFloats{nullptr, multiply_float<FloatBlock<Kind>>, decode_strip<FloatBlock<Kind>>, nullptr};
template <class Block>
constexpr TileKernels kQuantized{multiply_int8<Block>, multiply_float<Block>, decode_strip<Block>, streams<Block>()};
template <class L>
constexpr TileKernels kCodes = kQuantized<QuantizedBlock<L>>;
template <class L>
constexpr TileKernels kIndices = kQuantized<CodebookBlock<L>>;

constexpr Kernels kernel_table(const char* name) {
  return {
      name,
      gate,
      quantize,
      {kFloats<Format::F32>, kFloats<Format::F16>, kFloats<Format::BF16>, kCodes<Q8_0>, kCodes<Q4_0>,
       kCodes<Q4_1>, kCodes<Q5_0>, kCodes<Q5_1>, kCodes<Q2_K>, kCodes<Q3_K>, kCodes<Q4_K>, kCodes<Q5_K>,
       kCodes<Q6_K>, kCodes<IQ4_NL>, kCodes<IQ4_XS>, kCodes<MXFP4>, kCodes<NVFP4>, kCodes<Ternary>,
       kCodes<Ternary>, kIndices<IQ1_S>, kIndices<IQ1_M>, kIndices<IQ2_XXS>, kIndices<IQ2_XS>, kIndices<IQ2_S>,
       kIndices<IQ3_XXS>, kIndices<IQ3_S>},
      multiply_panel,
      {add_low_rank<float>, add_low_rank<uint16_t>},
      {attend<CacheFormat::F32>, attend<CacheFormat::F16>, attend<CacheFormat::BF16>, attend<CacheFormat::Q8>,
       attend<CacheFormat::Q4>},
      multiply_floats,
      softmax_gradient,
      delta_rule,
      norm,
  };
}

}  // namespace
}  // namespace jaxir
