// Any little-endian processor, lane by lane.
constexpr int kLanes = 4, kFloatDepth = 4, kInt8Vectors = 1, kInt8Rows = 1, kMostPermuted = 0;
constexpr bool kDotTakesUnsignedBytes = false, kHasPanels = false, kReadsStreams = false;
#include "half.h"
#include "vectors.h"

namespace jaxir {
namespace {

template <class Vector, class Stored, class Widen>
INLINE Vector load_lanes(const void* from, Widen widen) {
  Stored s[kLanes];
  std::memcpy(s, from, sizeof s);
  return Vector{widen(s[0]), widen(s[1]), widen(s[2]), widen(s[3])};
}

INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE float total(Floats x) { return (x[0] + x[1]) + (x[2] + x[3]); }
INLINE int32_t total(Ints x) { return x[0] + x[1] + x[2] + x[3]; }
INLINE Floats load_halves(const void* from) { return load_lanes<Floats, uint16_t>(from, from_half); }
INLINE Words load_shorts(const void* from) {
  return load_lanes<Words, uint16_t>(from, [](uint32_t v) { return v; });
}
INLINE Ints load_signed_bytes(const void* from) {
  return load_lanes<Ints, int8_t>(from, [](int32_t v) { return v; });
}

INLINE float largest(Floats x) {
  float top = x[0];
  for (int lane = 1; lane < kLanes; ++lane) top = x[lane] > top ? x[lane] : top;
  return top;
}

INLINE void store_bytes(int8_t* to, Ints x) {
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = x[lane];
}

template <class Fetch>
INLINE Words gather(Fetch fetch) { return gather_four(fetch, 0); }

// A copy of this loop for each use would take longer to compile than all the rest.
__attribute__((noinline, pure)) Words look_up(const uint8_t* table, Words codes) {
  typedef uint8_t Bytes __attribute__((vector_size(sizeof(Words))));
  Bytes bytes = Bytes(codes);
  ROLLED for (size_t i = 0; i < sizeof bytes; ++i) bytes[i] = table[bytes[i]];
  return Words(bytes);
}

// Works in 16-bit halves of the lanes, where two products fit and every processor has a multiply.
template <int Bits, int N>
INLINE void dot(const Words (&codes)[1][N], const Int8Run* x, int at, Ints (&sums)[1][1]) {
  typedef int16_t Shorts __attribute__((vector_size(sizeof(Words))));
  const auto even = [](Words w) { return Shorts(w << 8 & 0xff00ff00) >> 8; };
  const auto odd = [](Words w) { return Shorts(w) >> 8; };
  UNROLL for (int word = 0; word < N; ++word) {
    const Words w = codes[0][word], four = load<uint32_t>(x->codes + at + 4 * word) + Words{};
    const Words pairs = Words(even(w) * even(four) + odd(w) * odd(four));
    sums[0][0] += (Ints(pairs << 16) >> 16) + (Ints(pairs) >> 16);
  }
}

}  // namespace
}  // namespace jaxir

#include "kernel_table.h"

const jaxir::Kernels jaxir::portable = jaxir::kernel_table("portable");
