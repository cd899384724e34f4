// The vector types of one instruction set. Include it after defining kLanes.
//
// Everything that an instruction set's file compiles has internal linkage, and uses no function
// template of the standard library: the linker could otherwise give its AVX-512 copy to all callers.
#pragma once

#include <cstring>

#include "kernels.h"

#define INLINE inline __attribute__((always_inline))
#define ROLLED _Pragma("GCC unroll 1")
#if defined(__SANITIZE_ADDRESS__)  // with a check on every access, unrolled loops take minutes to compile
#define UNROLL ROLLED
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

namespace jaxir {
namespace {

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));  // four codes in each lane

template <class T>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

template <class Fetch>
INLINE auto gather_four(Fetch fetch, int first) {
  typedef uint32_t Four __attribute__((vector_size(16)));
  Four words = {fetch(first)};
  UNROLL for (int lane = 1; lane < 4; ++lane) words[lane] = fetch(first + lane);
  return words;
}

template <int Size>
INLINE Words look_up_pairs(const uint16_t* table, Words indices);  // defined where kMostPermuted is not 0

}  // namespace
}  // namespace jaxir
