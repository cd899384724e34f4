// Reads one block of a tile, in the layout that packed.py describes. `column` is a row of the matrix,
// and so a column of the product. Runs must be opened before their codes are read. `strip` gives a function of
// (k, column), for the values of eight of the matrix's columns.
#pragma once

#include "arithmetic.h"

namespace jaxir {
namespace {

template <Format Kind>
struct FloatBlock {
  static constexpr int kValueBytes = Kind == Format::F32 ? 4 : 2;
  static constexpr int kSize = kStrip, kBytes = kTile * kSize * kValueBytes;
  const uint8_t* bytes;

  INLINE FloatBlock(const Tile& tile, int64_t number) : bytes(tile.bytes + number * kBytes) {}

  INLINE auto strip(int) const {
    return [this](int k, int column) __attribute__((always_inline)) {
      const uint8_t* at = bytes + (k * kTile + column) * kValueBytes;
      if (Kind == Format::F32) return load<Floats>(at);
      return Kind == Format::F16 ? load_halves(at) : load_bfloats(at);
    };
  }
};

// The codes 4 * word .. 4 * word + 3 of a run of a plane, one to a byte, from bit `to_bit` of it.
template <int Bits>
INLINE Words plane(const uint8_t* start, int run, int word, int column, int to_bit) {
  const Words words = load<Words>(start + ((run * Bits + word % Bits) * kTile + column) * 4);
  const int from_bit = word / Bits * Bits;
  const Words moved = from_bit >= to_bit ? words >> (from_bit - to_bit) : words << (to_bit - from_bit);
  return moved & (((1u << Bits) - 1) * 0x01010101u << to_bit);
}

// What a block of most formats is. Each format below says where it differs, as in formats.py.
struct Layout {
  static constexpr int kSize = 32, kGroup = 32, kLowBits = 4, kHighBits = 0, kZero = 0, kFactorBits = 8;
  static constexpr bool kHasBase = false, kExponent = false, kFloatFactors = false;
  static constexpr uint8_t kLevels[16] = {};  // if given, what each code stands for, plus kZero
};

// A value is scale * (code - kZero) + base, where scale and base hold for a group of codes.
template <class L>
struct QuantizedBlock : L {
  static constexpr bool kLooksUp = L::kLevels[0] != 0;
  static constexpr int kBits = kLooksUp ? __builtin_ctz(L::kZero) + 1 : L::kLowBits + L::kHighBits;
  static constexpr int kFactors = L::kSize == L::kGroup ? 0 : L::kSize / L::kGroup;
  static constexpr int kFactorBytes = kFactors * L::kFactorBits / 8 * kTile;
  static constexpr int kBaseAt = (L::kFloatFactors ? 0 : L::kExponent ? 1 : 2) * kTile;
  static constexpr int kScaleFactorsAt = kBaseAt + L::kHasBase * 2 * kTile;
  static constexpr int kBaseFactorsAt = kScaleFactorsAt + kFactorBytes;
  static constexpr int kLowAt = kBaseFactorsAt + L::kHasBase * kFactorBytes;
  static constexpr int kHighAt = kLowAt + L::kSize * L::kLowBits / 8 * kTile;
  static constexpr int kBytes = kHighAt + L::kSize * L::kHighBits / 8 * kTile;
  const uint8_t* bytes;

  INLINE QuantizedBlock(const Tile& tile, int64_t number) : bytes(tile.bytes + number * kBytes) {}
  INLINE void open(unsigned, unsigned) {}

  INLINE Floats scale(int group, int column) const {
    if constexpr (L::kFloatFactors) return half_of_e4m3(load_signed_bytes(bytes + group * kTile + column));
    if constexpr (L::kExponent) {
      const Ints exponent = load_signed_bytes(bytes + column) & 0xff;
      return exponent > 0 ? Floats((exponent - 1) << 23) : Floats{};  // subnormal scales count as zero
    }
    return factor(0, kScaleFactorsAt, group, column);
  }
  INLINE Floats base(int group, int column) const { return factor(kBaseAt, kBaseFactorsAt, group, column); }

  // The codes 4 * word .. 4 * word + 3 of a run, one to a byte, of kBits bits.
  INLINE Words codes(int run, int word, int column) const {
    const Words low = plane<L::kLowBits>(bytes + kLowAt, run, word, column, 0);
    if constexpr (kLooksUp) return look_up(L::kLevels, low);
    if constexpr (L::kHighBits > 0) return low | plane<L::kHighBits>(bytes + kHighAt, run, word, column, L::kLowBits);
    return low;
  }

  INLINE auto strip(unsigned number) const {
    const int run = number / 4, first_word = number % 4 * 2, group = number * kStrip / L::kGroup;
    return [this, run, first_word, group](int k, int column) __attribute__((always_inline)) {
      const Ints code = Ints(codes(run, first_word + k / 4, column) >> k % 4 * 8 & 0xff);
      const Floats product = scale(group, column) * to_floats(code - L::kZero);
      return L::kHasBase ? product + base(group, column) : product;
    };
  }

 private:
  INLINE Floats factor(int at, int factors_at, int group, int column) const {
    const Floats whole = load_halves(bytes + at + 2 * column);
    if constexpr (kFactors == 0) return whole;
    const Ints stored = load_signed_bytes(bytes + factors_at + group * L::kFactorBits / 8 * kTile + column);
    return whole * to_floats(L::kFactorBits == 8 ? stored : stored >> group % 2 * 4 & 15);
  }

  // Half of what an unsigned E4M3 byte stands for, or 0 for its NaN. Only a subnormal one has the smaller second form.
  static INLINE Floats half_of_e4m3(Ints byte) {
    const Floats normal = Floats(((byte & 127) << 20) + (119 << 23));
    const Floats subnormal = fma(normal, splat(2), splat(-0x1p-7f));
    return byte == 127 ? Floats{} : normal < subnormal ? normal : subnormal;
  }
};

// clang-format off
struct Q8_0 : Layout { static constexpr int kLowBits = 8, kZero = 128; };
struct Q4_0 : Layout { static constexpr int kZero = 8; };
struct Q4_1 : Layout { static constexpr bool kHasBase = true; };
struct Q5_0 : Layout { static constexpr int kHighBits = 1, kZero = 16; };
struct Q5_1 : Q4_1 { static constexpr int kHighBits = 1; };
struct Q2_K : Q4_1 { static constexpr int kSize = 256, kGroup = 16, kLowBits = 2, kFactorBits = 4; };
struct Q3_K : Layout { static constexpr int kSize = 256, kGroup = 16, kLowBits = 2, kHighBits = 1, kZero = 4; };
struct Q4_K : Q4_1 { static constexpr int kSize = 256; };
struct Q5_K : Q5_1 { static constexpr int kSize = 256; };
struct Q6_K : Layout { static constexpr int kSize = 256, kGroup = 16, kHighBits = 2, kZero = 32; };
struct IQ4_NL : Layout {
  static constexpr int kZero = 128;
  static constexpr uint8_t kLevels[] = {1, 24, 45, 63, 79, 93, 106, 118,
                                        129, 141, 153, 166, 181, 197, 217, 241};
};
struct IQ4_XS : IQ4_NL { static constexpr int kSize = 256; };
struct MXFP4 : Layout {
  static constexpr int kZero = 16;
  static constexpr bool kExponent = true;
  static constexpr uint8_t kLevels[] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};
};
struct NVFP4 : MXFP4 {
  static constexpr int kSize = 64, kGroup = 16;
  static constexpr bool kExponent = false, kFloatFactors = true;
};
struct Ternary : Layout { static constexpr int kSize = 256, kGroup = 256, kLowBits = 2, kZero = 1; };
// clang-format on

}  // namespace
}  // namespace jaxir
