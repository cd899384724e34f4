// Scalar conversions of 16-bit floats, for the code that has no instruction for them.
#pragma once

#include <cstdint>
#include <cstring>

namespace jaxir {
namespace {

constexpr float kLargestHalf = 65504.f, kLargestBfloat = 0x1.fep127f;

template <class To, class From>
inline To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// XLA's threads flush subnormal operands to zero, so no step here may have one.
inline float from_half(uint16_t half) {
  const uint32_t exponent = half >> 10 & 31, fraction = half & 0x3ff;
  const uint32_t bits = exponent == 0 ? bit_cast<uint32_t>(fraction * 0x1p-24f)
                                      : (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
  return bit_cast<float>(bits | uint32_t(half & 0x8000) << 16);
}

// Rounds to even, and gives NaN for what is out of range. It has no branch, so that loops vectorise.
inline uint16_t to_half(float value) {
  const auto pick = [](bool first, uint32_t a, uint32_t b) { return b ^ ((a ^ b) & -uint32_t(first)); };
  const int32_t bits = bit_cast<uint32_t>(value) & 0x7fffffff;
  // Adding 0.5 leaves a subnormal's bits, rounded, at the bottom of the significand.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(bits) + 0.5f) & 0x7ff;
  const uint32_t normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const uint32_t finite = pick(bits < bit_cast<int32_t>(0x1p-14f), subnormal, normal);
  return (bit_cast<uint32_t>(value) >> 16 & 0x8000) | pick(bits <= bit_cast<int32_t>(kLargestHalf), finite, 0x7e00);
}

// Likewise.
inline uint16_t to_bfloat(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  return __builtin_fabsf(value) <= kLargestBfloat ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
}

}  // namespace
}  // namespace jaxir
