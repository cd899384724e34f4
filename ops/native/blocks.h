// Reads one block of a tile, in the layout that packed.py describes. `column` is a row of the matrix,
// and so a column of the product.
#pragma once

namespace jaxir {
namespace {

template <Format Kind>
struct FloatBlock {
  static constexpr int kValueBytes = Kind == Format::F32 ? 4 : 2;
  static constexpr int kSize = kStrip, kBytes = kTile * kSize * kValueBytes;
  const uint8_t* bytes;

  INLINE Floats value(int strip, int k, int column) const {
    const uint8_t* at = bytes + ((strip * kStrip + k) * kTile + column) * kValueBytes;
    if (Kind == Format::F32) return load<Floats>(at);
    return Kind == Format::F16 ? load_halves(at) : load_bfloats(at);
  }
};

// What a block of most formats is. Each format below says where it differs, as in formats.py.
struct Layout {
  static constexpr int kSize = 32, kGroup = 32, kLowBits = 4, kHighBits = 0, kZero = 0, kFactorBits = 8;
  static constexpr bool kHasBase = false, kExponent = false;
  static constexpr uint8_t kLevels[16] = {};  // if given, what each code stands for, plus kZero
};

// A value is scale * (code - kZero) + base, where scale and base hold for a group of codes.
template <class L>
struct QuantizedBlock : L {
  static constexpr bool kLooksUp = L::kLevels[0] != 0;
  static constexpr int kBits = kLooksUp ? __builtin_ctz(L::kZero) + 1 : L::kLowBits + L::kHighBits;
  static constexpr int kFactors = L::kSize == L::kGroup ? 0 : L::kSize / L::kGroup;
  static constexpr int kFactorBytes = kFactors * L::kFactorBits / 8 * kTile;
  static constexpr int kBaseAt = (L::kExponent ? 1 : 2) * kTile;
  static constexpr int kScaleFactorsAt = kBaseAt + L::kHasBase * 2 * kTile;
  static constexpr int kBaseFactorsAt = kScaleFactorsAt + kFactorBytes;
  static constexpr int kLowAt = kBaseFactorsAt + L::kHasBase * kFactorBytes;
  static constexpr int kHighAt = kLowAt + L::kSize * L::kLowBits / 8 * kTile;
  static constexpr int kBytes = kHighAt + L::kSize * L::kHighBits / 8 * kTile;
  const uint8_t* bytes;

  INLINE QuantizedBlock(const uint8_t* bytes) : bytes(bytes) {}

  INLINE Floats scale(int group, int column) const {
    if constexpr (L::kExponent) {
      const Ints exponent = load_signed_bytes(bytes + column) & 0xff;
      return exponent > 0 ? Floats((exponent - 1) << 23) : Floats{};  // subnormal scales count as zero
    }
    return factor(0, kScaleFactorsAt, group, column);
  }
  INLINE Floats base(int group, int column) const { return factor(kBaseAt, kBaseFactorsAt, group, column); }

  // The codes 4 * word .. 4 * word + 3 of a run, one to a byte, of kBits bits.
  INLINE Words codes(int run, int word, int column) const {
    const Words low = plane<L::kLowBits>(kLowAt, run, word, column, 0);
    if constexpr (kLooksUp) return look_up(L::kLevels, low);
    if constexpr (L::kHighBits > 0) return low | plane<L::kHighBits>(kHighAt, run, word, column, L::kLowBits);
    return low;
  }

  INLINE Floats value(int strip, int k, int column) const {
    const int i = strip * kStrip + k;
    const Ints code = Ints(codes(i / kRun, i % kRun / 4, column) >> k % 4 * 8 & 0xff);
    const Floats product = scale(i / L::kGroup, column) * to_floats(code - L::kZero);
    return L::kHasBase ? product + base(i / L::kGroup, column) : product;
  }

 private:
  INLINE Floats factor(int at, int factors_at, int group, int column) const {
    const Floats whole = load_halves(bytes + at + 2 * column);
    if constexpr (kFactors == 0) return whole;
    const Ints stored = load_signed_bytes(bytes + factors_at + group * L::kFactorBits / 8 * kTile + column);
    return whole * to_floats(L::kFactorBits == 8 ? stored : stored >> group % 2 * 4 & 15);
  }

  template <int Bits>
  INLINE Words plane(int at, int run, int word, int column, int to_bit) const {
    const Words words = load<Words>(bytes + at + ((run * Bits + word % Bits) * kTile + column) * 4);
    const int from_bit = word / Bits * Bits;
    const Words moved = from_bit >= to_bit ? words >> (from_bit - to_bit) : words << (to_bit - from_bit);
    return moved & (((1u << Bits) - 1) * 0x01010101u << to_bit);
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
// clang-format on

}  // namespace
}  // namespace jaxir
