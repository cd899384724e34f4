// Reads matrices in the canonical layout, which formats.py describes. A thread fetches one run of one row, and
// decodes it in registers, eight values at a time, to pairs.
#pragma once

#include "common.cuh"

struct Fields {
  const void* values;
  const u8* exponent;
  const u16 *scale, *base;
  const signed char *scale_factors, *base_factors;
  const u8 *low, *high;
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

// The parameters are those of `Format`.
template <int kBlock, int kGroup, int kLowBits, int kHighBits, int kZero, bool kHasBase, int kFactorBits,
          bool kHasExponent, int... kLevels>
class Quantised {
  static constexpr int kGroups = kRun / kGroup;
  static constexpr int kFactorBytes = kGroup < kBlock ? kGroups * kFactorBits / 8 : 0;  // for a run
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
      const float step = (kHasExponent ? power_of_two(scale) : from_half(scale)) * factor(scale_factors, group);
      const float middle = kHasBase ? from_half(base) * factor(base_factors, group) + step * kCentre : 0;
      Vector<u32, 4> values;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] = fma_pairs(levels(bytes(2 * index + i / 2), i % 2), pair_of(step, step), pair_of(middle, middle));
      }
      return values;
    }

    // Four neighbours' codes, or the levels that they stand for.
    u32 bytes(int quad) const {
      u32 codes = from_plane(low, quad);
      if constexpr (kHighBits > 0) codes |= from_plane(high, quad) << kLowBits;
      if constexpr (kLooksUp) return look_up(codes);
      return codes;
    }
  };

  Quantised(const Fields& fields, i64 first_row, int columns) : fields_(fields), runs_(columns / kRun) {
    const i64 run = first_row * runs_, block = run / (kBlock / kRun);
    fields_.low += run * 4 * kLowBits;
    fields_.high += run * 4 * kHighBits;
    fields_.exponent += block * kHasExponent;
    fields_.scale += block * !kHasExponent;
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
    result.scale = kHasExponent ? fields_.exponent[block] : fields_.scale[block];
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
    return kFactorBits == 4 ? factors >> 4 * group & 15 : float(static_cast<signed char>(factors >> 8 * group));
  }

  static float power_of_two(u32 exponent) { return __uint_as_float(exponent < 2 ? 1 << (21 + exponent) : (exponent - 1) << 23); }

  static constexpr u32 table_word(int index) {
    u32 word = 0;
    int at = 0;
    ((word |= at / 4 == index ? u32(kLevels + kCentre) << at % 4 * 8 : 0, ++at), ...);
    return word;
  }

  // A permutation picks among eight bytes: so among each half of the table, and then between the halves.
  static u32 look_up(u32 codes) {
    constexpr u32 kTable[] = {table_word(0), table_word(1), table_word(2), table_word(3)};
    const u32 nibbles = __byte_perm(codes | codes >> 4, 0, 0x4420), in_half = nibbles & 0x7777;
    return __byte_perm(__byte_perm(kTable[0], kTable[1], in_half), __byte_perm(kTable[2], kTable[3], in_half),
                       0x3210 | (nibbles >> 1 & 0x4444));
  }

  // Two of four bytes, less `kCentre`, exactly. The bf16 0x43nn is 128 + nn up to 255; an eighth bit falls into
  // the exponent instead, and so chooses between subtracting 128 and 256.
  static u32 levels(u32 bytes, int half) {
    constexpr u32 kOnes = 0x3f803f80;
    const u32 biased = __byte_perm(bytes, 0x43, half ? 0x4342 : 0x4140);
    if (kTakesAByte) return fma_pairs(biased & 0xff7fff7f, kOnes, (biased & 0xff80ff80) ^ 0x80808080);
    return fma_pairs(biased, kOnes, 0x10001u * (0xc300 + kCentre));
  }

  Fields fields_;
  const int runs_;
};

// One part of a stack, and what the blocks from `first_block` on do with it.
struct Part {
  Fields fields;
  int format;         // which of the kernel's
  const int* places;  // [members, 2]: each member's part and index. Null where the stack has one part
  int number;         // of this one
  int outputs, first_block, blocks;
  const float* residual;
  float* out;
};

// The stacks of a call. Which part holds a member is data, so the kernel chooses, where XLA would ask the host.
template <int kParts, class... Formats>
struct Stacks {
  const int* member;
  int members, choices, columns;
  Part parts[kParts];

  // The one that a block works on.
  Part part(int block) const {
    Part chosen = parts[0];
#pragma unroll
    for (int i = 1; i < kParts; ++i) {
      const Part& each = parts[i];
      const bool holds = !each.places || each.places[2 * clamp(*member, members)] == each.number;
      if (holds && within(block - each.first_block, each.blocks)) chosen = each;
    }
    return chosen;
  }

  // Calls `use(part, matrix)`.
  template <class Use>
  void open(int block, int choice, Use use) const {
    const Part chosen = part(block);
    const i64 index = chosen.places ? chosen.places[2 * clamp(*member, members) + 1] : clamp(*member, members);
    const i64 first_row = (index * choices + choice) * chosen.outputs;
    int format = 0;
    ((chosen.format == format++ ? use(chosen, Formats(chosen.fields, first_row, columns)) : void()), ...);
  }
};
