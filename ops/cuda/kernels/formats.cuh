// Reads matrices in the canonical layout, which formats.py describes. A thread fetches one run of one row, and
// decodes it in registers, eight values at a time, to pairs.
#pragma once

#include "common.cuh"

struct Fields {
  const void* values;
  const u8* exponent;
  const u16 *scale, *base;
  const signed char *scale_factors, *base_factors;
  const u8 *low, *high, *signs;
  const u32* codebook;
};

template <class Type>
class Floats {
 public:
  static constexpr int kWords = 16;  // the registers that a fetched run takes

  struct Run {
    Vector<u32, 4> pieces[4];
    Vector<u32, 4> piece(int index) const { return pieces[index]; }
  };

  Floats(const Fields& fields, i64 first_row, int columns)
      : width_(ceil_div(columns, 8) * 8), values_(static_cast<const Type::Stored*>(fields.values) + first_row * width_) {}

  // Past the end of a row, this and `Quantised` repeat its last values.
  Run fetch(int row, int run) const {
    Run result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      result.pieces[i] = Type::template pairs<4>(values_ + i64(row) * width_ + min(run * kRun + 8 * i, width_ - 8));
    }
    return result;
  }

 private:
  const int width_;
  const Type::Stored* const values_;
};

// Four of the levels, each plus `kCentre`, as bytes.
template <int kCentre, int... kLevels>
constexpr u32 table_word(int index) {
  u32 word = 0;
  int at = 0;
  ((word |= at / 4 == index ? u32(kLevels + kCentre) << at % 4 * 8 : 0, ++at), ...);
  return word;
}

// Likewise, those that four codes stand for. A permutation picks among eight bytes: so among each half of the
// table, and then between the halves.
template <int... kNumbers>
u32 look_up(u32 codes) {
  constexpr u32 kTable[] = {table_word<kNumbers...>(0), table_word<kNumbers...>(1), table_word<kNumbers...>(2),
                            table_word<kNumbers...>(3)};
  const u32 nibbles = __byte_perm(codes | codes >> 4, 0, 0x4420), in_half = nibbles & 0x7777;
  return __byte_perm(__byte_perm(kTable[0], kTable[1], in_half), __byte_perm(kTable[2], kTable[3], in_half),
                     0x3210 | (nibbles >> 1 & 0x4444));
}

// Two of four bytes, less `kCentre`, exactly. The bf16 0x43nn is 128 + nn up to 255; an eighth bit falls into
// the exponent instead, and so chooses between subtracting 128 and 256.
template <int kCentre>
u32 centred(u32 bytes, int half) {
  constexpr u32 kOnes = 0x3f803f80;
  const u32 biased = __byte_perm(bytes, 0x43, half ? 0x4342 : 0x4140);
  if (kCentre == 128) return fma_pairs(biased & 0xff7fff7f, kOnes, (biased & 0xff80ff80) ^ 0x80808080);
  return fma_pairs(biased, kOnes, 0x10001u * (0xc300 + kCentre));
}

// The parameters are those of `Format`.
template <int kBlock, int kGroup, int kLowBits, int kHighBits, int kZero, bool kHasBase, int kFactorBits,
          bool kHasExponent, bool kHasFloatFactors, int... kLevels>
class Quantised {
  static constexpr int kGroups = ceil_div(kRun, kGroup);
  static constexpr int kFactorBytes = kGroup < kBlock ? kGroups * kFactorBits / 8 : 0;  // for a run
  static constexpr bool kHasScale = !kHasExponent && !kHasFloatFactors;
  static constexpr bool kLooksUp = sizeof...(kLevels) > 0;
  static constexpr bool kTakesAByte = kLowBits == 8 || ((kLevels < -64 || kLevels >= 64) || ...);
  // What stands for 0 once codes have become bytes. Where there is a base it moves to the middle code, which keeps
  // both terms small, and their rounding with them.
  static constexpr int kCentre = kTakesAByte ? 128 : kLooksUp ? 64 : kHasBase ? 1 << (kLowBits + kHighBits - 1) : kZero;

 public:
  static constexpr int kWords = kLowBits + kHighBits + (1 + kHasBase) * (1 + (kFactorBytes > 0));

  struct Run {
    Vector<u32, kLowBits> low;
    Vector<u32, kHighBits ? kHighBits : 1> high;
    u32 scale, base, scale_factors, base_factors;

    Vector<u32, 4> piece(int index) const {
      const int group = index * 8 / kGroup;
      const float whole = kHasScale ? from_half(scale) : kHasExponent ? power_of_two(scale) : 0.5f;
      const float step = whole * factor(scale_factors, group);
      const float middle = kHasBase ? from_half(base) * factor(base_factors, group) + step * kCentre : 0;
      Vector<u32, 4> values;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] = fma_pairs(centred<kCentre>(bytes(2 * index + i / 2), i % 2), pair_of(step, step), pair_of(middle, middle));
      }
      return values;
    }

    // Four neighbours' codes, or the levels that they stand for.
    u32 bytes(int quad) const {
      u32 codes = from_plane(low, quad);
      if constexpr (kHighBits > 0) codes |= from_plane(high, quad) << kLowBits;
      if constexpr (kLooksUp) return look_up<kCentre, kLevels...>(codes);
      return codes;
    }
  };

  Quantised(const Fields& fields, i64 first_row, int columns) : fields_(fields), runs_(columns / kRun) {
    const i64 run = first_row * runs_, block = run / (kBlock / kRun);
    fields_.low += run * 4 * kLowBits;
    fields_.high += run * 4 * kHighBits;
    fields_.exponent += block * kHasExponent;
    fields_.scale += block * kHasScale;
    fields_.base += block * kHasBase;
    fields_.scale_factors += run * kFactorBytes;
    fields_.base_factors += run * kFactorBytes * kHasBase;
  }

  Run fetch(int row, int run_of_row) const {
    const i64 run = u32(row * runs_ + min(run_of_row, runs_ - 1)), block = u32(run) / (kBlock / kRun);
    const auto factors = [&](const signed char* field) -> u32 {
      return kFactorBytes == 2 ? load<u16, 1>(field + 2 * run)[0] : u8(field[run]);
    };
    Run result = {load<u32, kLowBits>(fields_.low + run * 4 * kLowBits)};
    if constexpr (kHighBits > 0) result.high = load<u32, kHighBits>(fields_.high + run * 4 * kHighBits);
    if (!kHasFloatFactors) result.scale = kHasExponent ? fields_.exponent[block] : fields_.scale[block];
    if (kHasBase) result.base = fields_.base[block];
    if (kFactorBytes) result.scale_factors = factors(fields_.scale_factors);
    if (kFactorBytes && kHasBase) result.base_factors = factors(fields_.base_factors);
    return result;
  }

 private:
  template <int kBits>
  static u32 from_plane(const Vector<u32, kBits>& plane, int quad) {
    return plane[quad % kBits] >> kBits * (quad / kBits) & 0x01010101u * ((1 << kBits) - 1);
  }

  static float factor(u32 factors, int group) {
    if (!kFactorBytes) return 1;
    if (kHasFloatFactors) {  // an f16 with an E4M3's bits is 256 times smaller. ggml reads the NaN as 0
      const u8 byte = factors >> 8 * group;
      return byte == 127 ? 0 : from_half((byte & 127) << 7) * 256;
    }
    return kFactorBits == 4 ? factors >> 4 * group & 15 : float(static_cast<signed char>(factors >> 8 * group));
  }

  static float power_of_two(u32 exponent) { return __uint_as_float(exponent < 2 ? 1 << (21 + exponent) : (exponent - 1) << 23); }

  Fields fields_;
  const int runs_;
};

// The parameters are those of `CodebookFormat`. The code book is read through the cache.
template <int kGroup, int kEntry, int kHighBits, bool kHasSigns, int kDivisor, int... kLevels>
class Indexed {
  static constexpr int kBlock = 256, kCentre = 64;
  static constexpr int kLowWords = kRun / kEntry / 4;  // for a run

 public:
  static constexpr int kWords = kLowWords + (kHighBits > 0) + kHasSigns + 3;

  struct Run {
    const u32* codebook;
    Vector<u32, kLowWords> low;
    u32 high, signs, scale, factors;
    u32 number;  // in its block. Runs share `high` and `factors`, and shifting them in `fetch` would wait for memory

    Vector<u32, 4> piece(int index) const {
      const u32 factor = factors >> 4 * (kGroup == kRun ? number % 2 : index / 2) & 15;
      const float step = from_half(scale) * (factor * (2.f / kDivisor) + 1.f / kDivisor);
      u32 nibbles = kEntry == 8 ? entry(index) : entry(2 * index) | entry(2 * index + 1) << 4;
      if (kHasSigns) nibbles |= signs << (3 - index) & 0x88888888;
      Vector<u32, 4> values;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 bytes = look_up<kCentre, kLevels...>(nibbles >> i / 2 * 4 & 0x0f0f0f0f);
        values[i] = fma_pairs(centred<kCentre>(bytes, i % 2), pair_of(step, step), 0);
      }
      return values;
    }

    u32 entry(int which) const {
      u32 code = low[which / 4] >> which % 4 * 8 & 255;
      if constexpr (kHighBits > 0) {
        const u32 quad = (number * kLowWords + which / 4) % 8;
        code |= (high >> (quad / kHighBits * kHighBits + which % 4 * 8) & ((1 << kHighBits) - 1)) << 8;
      }
      return codebook[code];
    }
  };

  Indexed(const Fields& fields, i64 first_row, int columns) : fields_(fields), runs_(columns / kRun) {
    const i64 block = first_row * (columns / kBlock);
    fields_.scale += block;
    fields_.scale_factors += block * (kBlock / kGroup / 2);
    fields_.low += block * (kBlock / kEntry);
    fields_.high += block * (kBlock / kEntry * kHighBits / 8);
    fields_.signs += block * (kBlock / 8 * kHasSigns);
  }

  Run fetch(int row, int run_of_row) const {
    const u32 run = row * runs_ + min(run_of_row, runs_ - 1), quad = run * kLowWords;
    Run result = {fields_.codebook, load<u32, kLowWords>(fields_.low + i64(quad) * 4)};
    static_assert(kLowWords == 1 || kHighBits <= 1, "a run's high bits must lie in one word");
    if constexpr (kHighBits > 0) result.high = load<u32, 1>(fields_.high + i64(quad / 8 * kHighBits + quad % kHighBits) * 4)[0];
    if (kHasSigns) result.signs = load<u32, 1>(fields_.signs + i64(run) * 4)[0];
    result.scale = fields_.scale[run / (kBlock / kRun)];
    result.factors = u8(fields_.scale_factors[run / (2 * kGroup / kRun)]);
    result.number = run_of_row % (kBlock / kRun);
    return result;
  }

 private:
  Fields fields_;
  const int runs_;
};
