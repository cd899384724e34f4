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

// A value is scale * (code - Zero) + base, where scale and base hold for a group of codes.
template <int Size, int Group, int LowBits, int HighBits, int Zero, bool HasBase>
struct QuantizedBlock {
  static constexpr int kSize = Size, kGroup = Group, kBits = LowBits + HighBits, kZero = Zero;
  static constexpr bool kHasBase = HasBase;
  static constexpr int kFactors = Size == Group ? 0 : Size / Group;
  static constexpr int kBaseAt = 2 * kTile;
  static constexpr int kScaleFactorsAt = kBaseAt + HasBase * 2 * kTile;
  static constexpr int kBaseFactorsAt = kScaleFactorsAt + kFactors * kTile;
  static constexpr int kLowAt = kBaseFactorsAt + HasBase * kFactors * kTile;
  static constexpr int kHighAt = kLowAt + Size * LowBits / 8 * kTile;
  static constexpr int kBytes = kHighAt + Size * HighBits / 8 * kTile;
  const uint8_t* bytes;

  INLINE Floats scale(int group, int column) const { return factor(0, kScaleFactorsAt, group, column); }
  INLINE Floats base(int group, int column) const { return factor(kBaseAt, kBaseFactorsAt, group, column); }

  // The codes 4 * word .. 4 * word + 3 of a run, one to a byte.
  INLINE Words codes(int run, int word, int column) const {
    const Words low = plane<LowBits>(kLowAt, run, word, column, 0);
    if constexpr (HighBits > 0) return low | plane<HighBits>(kHighAt, run, word, column, LowBits);
    return low;
  }

  INLINE Floats value(int strip, int k, int column) const {
    const int i = strip * kStrip + k;
    const Ints code = Ints(codes(i / kRun, i % kRun / 4, column) >> k % 4 * 8 & 0xff);
    const Floats product = scale(i / Group, column) * to_floats(code - Zero);
    return HasBase ? product + base(i / Group, column) : product;
  }

 private:
  INLINE Floats factor(int at, int factors_at, int group, int column) const {
    const Floats whole = load_halves(bytes + at + 2 * column);
    if constexpr (kFactors == 0) return whole;
    return whole * to_floats(load_signed_bytes(bytes + factors_at + group * kTile + column));
  }

  template <int Bits>
  INLINE Words plane(int at, int run, int word, int column, int to_bit) const {
    const Words words = load<Words>(bytes + at + ((run * Bits + word % Bits) * kTile + column) * 4);
    const int from_bit = word / Bits * Bits;
    const Words moved = from_bit >= to_bit ? words >> (from_bit - to_bit) : words << (to_bit - from_bit);
    return moved & (((1u << Bits) - 1) * 0x01010101u << to_bit);
  }
};

using Q8_0 = QuantizedBlock<32, 32, 8, 0, 128, false>;
using Q4_0 = QuantizedBlock<32, 32, 4, 0, 8, false>;
using Q4_1 = QuantizedBlock<32, 32, 4, 0, 0, true>;
using Q5_0 = QuantizedBlock<32, 32, 4, 1, 16, false>;
using Q5_1 = QuantizedBlock<32, 32, 4, 1, 0, true>;
using Q4_K = QuantizedBlock<256, 32, 4, 0, 0, true>;
using Q5_K = QuantizedBlock<256, 32, 4, 1, 0, true>;
using Q6_K = QuantizedBlock<256, 16, 4, 2, 32, false>;

}  // namespace
}  // namespace jaxir
