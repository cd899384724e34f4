// Scalar conversions of 16-bit floats, for the code that has no instruction for them.
#pragma once

#include <cstdint>
#include <cstring>

namespace jaxir {
namespace {

constexpr float kLargestHalf = 65504.f;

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

// Rounds to even, and saturates instead of overflowing.
inline uint16_t to_half(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value) & 0x7fffffff;
  const uint16_t sign = bit_cast<uint32_t>(value) >> 16 & 0x8000;
  const float magnitude = bit_cast<float>(bits);
  if (!(magnitude < kLargestHalf)) return sign | (magnitude == magnitude ? 0x7bff : 0x7e00);
  // Adding 0.5 leaves a subnormal's bits, rounded, at the bottom of the significand.
  if (magnitude < 0x1p-14f) return sign | (bit_cast<uint32_t>(magnitude + 0.5f) & 0x7ff);
  return sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

inline uint16_t to_bfloat(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
}

}  // namespace
}  // namespace jaxir
