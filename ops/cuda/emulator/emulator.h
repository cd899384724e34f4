// What the kernels use of CUDA, for a C++ compiler: the counterpart of kernels/device.cuh.
#pragma once

#define __global__ __attribute__((visibility("default")))
#define __launch_bounds__(...)

struct Dim3 {
  unsigned x, y, z;
};

#pragma GCC visibility push(default)
extern Dim3 threadIdx, blockIdx, gridDim;

namespace emulator {

// Each returns once every lane of the warp has called it.
const unsigned* exchange(unsigned word);  // gives every lane's
void multiply(float* sums, const unsigned* a, const unsigned* b);

void barrier();
// The block's own memory, which starts as NaN.
void* shared_memory(unsigned bytes);

template <class... Pointers>
void call(void (*kernel)(Pointers...), void** parameters) {
  struct Call {  // braces evaluate their operands in order
    Call(void (*kernel)(Pointers...), Pointers... pointers) { kernel(pointers...); }
  };
  Call{kernel, static_cast<Pointers>(*static_cast<void**>(*parameters++))...};
}

}  // namespace emulator
#pragma GCC visibility pop

extern "C" {
float expf(float), logf(float), tanhf(float), sqrtf(float), rintf(float), fabsf(float);
float fmaxf(float, float), fminf(float, float);
void sincosf(float, float*, float*);
}

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a < b ? b : a; }
inline float __expf(float x) { return expf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const auto byte = [&](int i) { return unsigned((low | 1ull * high << 32) >> (selector >> 4 * i & 7) * 8) & 255; };
  return byte(0) | byte(1) << 8 | byte(2) << 16 | byte(3) << 24;
}

// One thread runs at a time.
inline int atomicAdd(int* total, int amount) { return (*total += amount) - amount; }
inline void __threadfence() {}
inline void __syncthreads() { emulator::barrier(); }

template <class T>
T shuffle(T value, int lane) {
  return __builtin_bit_cast(T, emulator::exchange(__builtin_bit_cast(unsigned, value))[lane & 31]);
}

inline unsigned ballot(bool vote) {
  const unsigned* votes = emulator::exchange(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= votes[lane] << lane;
  return bits;
}

template <class T>
T& shared() {
  static_assert(sizeof(T) <= 48 << 10);
  return *static_cast<T*>(emulator::shared_memory(sizeof(T)));
}

inline float from_half(unsigned short half) {
  const float size = (half & 0x7c00) == 0x7c00 ? __uint_as_float(0x7f800000 | half << 13)
                     : half & 0x7c00           ? __uint_as_float(((half & 0x7fff) << 13) + (112 << 23))
                                               : (half & 0x3ff) * 0x1p-24f;
  return half & 0x8000 ? -fabsf(size) : size;
}

inline unsigned short to_half(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }

inline unsigned pair_of(float low, float high) {
  const auto round = [](float value) {
    const unsigned bits = __float_as_uint(value);
    return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
  };
  return round(low) | round(high) << 16;
}

inline unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
  const auto low = [](unsigned pair) { return __uint_as_float(pair << 16); };
  const auto high = [](unsigned pair) { return __uint_as_float(pair & 0xffff0000); };
  return pair_of(low(a) * low(b) + low(c), high(a) * high(b) + high(c));
}

inline void mma(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) { emulator::multiply(sums, a, b); }
