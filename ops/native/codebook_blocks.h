// Reads one block of a format whose codes are indices into a code book. `CodebookFormat` in formats.py describes
// the fields, and codebooks.py the book.
#pragma once

#include "blocks.h"

namespace jaxir {
namespace {

struct LookedUpStrip {
  alignas(64) float values[kStrip][kTile];

  INLINE Floats operator()(int k, int column) const { return load<Floats>(&values[k][column]); }
};

// A value is scale * (2 * factor + 1) / kDivisor * level. A nibble of an entry, with the sign as its top bit, picks
// the level.
template <class L>
struct CodebookBlock : L {
  static constexpr bool kHasBase = false;
  static constexpr int kSize = 256, kBits = __builtin_ctz(L::kZero) + 1;
  static constexpr int kIndexWords = kRun / L::kEntry / 4;  // for a run
  static constexpr int kEntries = 256 << L::kHighBits;
  static constexpr bool kPermutes = kEntries <= kMostPermuted;
  static constexpr int kFactorsAt = 2 * kTile;
  static constexpr int kLowAt = kFactorsAt + kSize / L::kGroup / 2 * kTile;
  static constexpr int kHighAt = kLowAt + kSize / L::kEntry * kTile;
  static constexpr int kSignsAt = kHighAt + kSize / L::kEntry * L::kHighBits / 8 * kTile;
  static constexpr int kBytes = kSignsAt + L::kHasSigns * kSize / 8 * kTile;
  const uint8_t* bytes;

  INLINE CodebookBlock(const Tile& tile, int64_t number) : bytes(tile.bytes + number * kBytes), book(tile.codebook) {}

  // Joins the low and high bits of these runs' indices, so that one scalar load fetches each. If permutations can look
  // them up, their folded entries take their place.
  INLINE void open(unsigned first_run, unsigned runs) {
    if constexpr (L::kHighBits == 0 && !kPermutes) return;
    ROLLED for (unsigned word = first_run * kIndexWords; word < (first_run + runs) * kIndexWords; ++word) {
      ROLLED for (int column = 0; column < kTile; column += kLanes) {
        const Words low = load<Words>(bytes + kLowAt + (word * kTile + column) * 4);
        Words high = {};
        if constexpr (L::kHighBits > 0) high = plane<L::kHighBits>(bytes + kHighAt, word / 8, word % 8, column, 0);
        Words even = (low & 0x00ff00ff) | (high << 8 & 0xff00ff00);
        Words odd = (low >> 8 & 0x00ff00ff) | (high & 0xff00ff00);
        if constexpr (kPermutes) {
          even = look_up_pairs<kEntries>(book->folded, even);
          odd = look_up_pairs<kEntries>(book->folded, odd);
        }
        store(pairs[word][0] + column, even);
        store(pairs[word][1] + column, odd);
      }
    }
  }

  INLINE Floats scale(unsigned group, int column) const {
    const Ints pair = load_signed_bytes(bytes + kFactorsAt + group / 2 * kTile + column);
    const Floats factor = to_floats(pair >> group % 2 * 4 & 15);
    return load_halves(bytes + 2 * column) * fma(factor, splat(2.f / L::kDivisor), splat(1.f / L::kDivisor));
  }

  // The levels 4 * word .. 4 * word + 3 of an open run, plus kZero, one to a byte.
  INLINE Words codes(int run, int word, int column) const { return levels(run, word / 2, word % 2, column); }

  // Looked up once, and not wherever a value is wanted.
  __attribute__((noinline)) LookedUpStrip strip(unsigned number) {
    if (opened != number / 4) open(opened = number / 4, 1);
    LookedUpStrip found;
    ROLLED for (int column = 0; column < kTile; column += kLanes) {
      const Floats step = scale(number * kStrip / L::kGroup, column);
      UNROLL for (int half = 0; half < 2; ++half) {
        const Words four = levels(number / 4, number % 4, half, column);
        UNROLL for (int k = 0; k < 4; ++k) {
          store(&found.values[4 * half + k][column], step * to_floats(Ints(four >> 8 * k & 0xff) - L::kZero));
        }
      }
    }
    return found;
  }

 private:
  const Codebook* book;
  unsigned opened = -1;                                      // by `strip`
  alignas(64) uint16_t pairs[8 * kIndexWords][2][kTile][2];  // for a word's even indices, then for its odd ones

  INLINE Words levels(int run, unsigned strip, int half, int column) const {
    Words nibbles = entries(run, L::kEntry == 8 ? strip : 2 * strip + half, column);
    if constexpr (L::kHasSigns) {
      const Words signs = load<Words>(bytes + kSignsAt + (run * kTile + column) * 4) << (3 - strip);
      if constexpr (L::kEntry == 4) return look_up(book->levels, nibbles | (signs >> 4 * half & 0x08080808));
      nibbles |= signs & 0x88888888;
    }
    return look_up(book->levels, nibbles >> 4 * half & 0x0f0f0f0f);
  }

  // The entry that each column's index `number` of the run names.
  INLINE Words entries(int run, unsigned number, int column) const {
    const unsigned word = run * kIndexWords + number / 4, half = number / 2 % 2;
    const auto* own = pairs[word][number % 2] + column;
    if constexpr (kPermutes) {
      constexpr int kBitsEach = 16 / L::kEntry;
      constexpr uint32_t kMask = L::kEntry == 8 ? 0x3333 : 0x0707;
      const Words pair = load<Words>(own);
      const Words lower = half ? pair >> 16 : pair, upper = half ? pair >> kBitsEach : pair << (16 - kBitsEach);
      return (lower & kMask) | (upper & kMask << 16);
    } else if constexpr (L::kHighBits > 0) {
      return gather([&](int lane) { return book->entries[own[lane][half]]; });
    } else {
      const uint8_t* low = bytes + kLowAt + (word * kTile + column) * 4 + number % 4;
      return gather([&](int lane) { return book->entries[low[4 * lane]]; });
    }
  }
};

// clang-format off
struct IQ2_XXS {
  static constexpr int kGroup = 32, kEntry = 8, kHighBits = 0, kZero = 64, kDivisor = 8;
  static constexpr bool kHasSigns = true;
};
struct IQ2_XS : IQ2_XXS { static constexpr int kGroup = 16, kHighBits = 1; };
struct IQ2_S : IQ2_XS { static constexpr int kHighBits = 2; };
struct IQ3_XXS : IQ2_XXS { static constexpr int kEntry = 4, kDivisor = 4; };
struct IQ3_S : IQ3_XXS { static constexpr int kHighBits = 1, kZero = 16, kDivisor = 1; };
struct IQ1_S : IQ2_XXS { static constexpr int kHighBits = 4, kZero = 16; static constexpr bool kHasSigns = false; };
struct IQ1_M : IQ1_S { static constexpr int kGroup = 16; };
// clang-format on

}  // namespace
}  // namespace jaxir
