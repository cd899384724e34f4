// AVX2's product of a tile with many rows.
//
// Sixteen registers cannot hold a run of weights for enough columns to repay each row's loads. So the run is decoded
// to memory, as a panel, and the registers hold sums instead. The integer sums are exact and the steps in floats are
// those of `DecodedRun`, so a row gets the same bits from both.
#pragma once

#include <type_traits>

#include "linear_kernel.h"

namespace jaxir {
namespace {

constexpr int kTileVectors = kTile / kLanes, kRunWords = kRun / 4;

// Keeps the compiler from reordering sums, for which it would need more registers than there are.
INLINE __m256i settled(__m256i x) {
  asm("" : "+x"(x));
  return x;
}

// For codes of under 8 bits, whose products are summed in 16 bits for `Batch` words. Formats that agree in these
// numbers share one loop.
template <int Groups, int Batch, bool HasZero, bool HasBase>
struct NarrowPanel {
  static constexpr int kFewestRows = 3, kRows = 4, kGroupWords = kRunWords / Groups;
  __m256i codes[kRunWords][kTileVectors];
  Floats scale[Groups][kTileVectors], base[Groups][kTileVectors], zero;

  template <class Block>
  INLINE bool decode(const Block& block, int run) {
    zero = splat(Block::kZero);
    ROLLED for (int v = 0; v < kTileVectors; ++v) {
      UNROLL for (int word = 0; word < kRunWords; ++word) codes[word][v] = __m256i(block.codes(run, word, v * kLanes));
      UNROLL for (int g = 0; g < Groups; ++g) {
        scale[g][v] = block.scale(run * Groups + g, v * kLanes);
        if constexpr (HasBase) base[g][v] = block.base(run * Groups + g, v * kLanes);
      }
    }
    return true;
  }

  __attribute__((noinline)) void multiply(const Int8Run* x, uint64_t rows, float* sums) const {
    for (; rows >= kRows; rows -= kRows, x += kRows, sums += kRows * kTile) {
      ROLLED for (int first = 0; first < kTileVectors; first += 2) multiply_part<kRows, 2>(x, first, sums);
    }
    ROLLED for (; rows > 0; --rows, ++x, sums += kTile) multiply_part<1, kTileVectors>(x, 0, sums);
  }

 private:
  template <int Rows, int Vectors>
  INLINE void multiply_part(const Int8Run* x, int first, float* sums) const {
    asm("" : : : "memory");  // loading again is cheaper than keeping what was loaded
    Floats products[Rows][Vectors];
    UNROLL for (int g = 0; g < Groups; ++g) {
      __m256i dots[Rows][Vectors], pairs[Rows][Vectors];
      UNROLL for (int step = 0; step < kGroupWords; ++step) {
        const int word = g * kGroupWords + step;
        UNROLL for (int row = 0; row < Rows; ++row) {
          const __m256i four = _mm256_set1_epi32(load<int32_t>(x[row].codes + 4 * word));
          UNROLL for (int v = 0; v < Vectors; ++v) {
            add(step, _mm256_maddubs_epi16(codes[word][first + v], four), pairs[row][v], dots[row][v]);
          }
        }
      }
      UNROLL for (int row = 0; row < Rows; ++row) {
        const Floats sum = splat(x[row].sums[Groups == 1 ? 2 : g]);
        UNROLL for (int v = 0; v < Vectors; ++v) {
          Floats &product = products[row][v], whole = to_floats(Ints(dots[row][v]));
          if constexpr (HasZero) whole = fma(-zero, sum, whole);  // exactly, as all are integers below 2^24
          product = g == 0 ? whole * scale[g][first + v] : fma(whole, scale[g][first + v], product);
          if constexpr (HasBase) product = fma(base[g][first + v], sum, product);
          float* out = sums + row * kTile + (first + v) * kLanes;
          if (g == Groups - 1) store(out, fma(product, splat(x[row].scale), load<Floats>(out)));
        }
      }
    }
  }

  static INLINE void add(int step, __m256i products, __m256i& pairs, __m256i& dot) {
    pairs = settled(step % Batch ? _mm256_add_epi16(pairs, products) : products);
    if (step % Batch < Batch - 1) return;
    const __m256i sum = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    dot = settled(step < Batch ? sum : _mm256_add_epi32(dot, sum));
  }
};

// For codes of 8 bits. maddubs takes only the magnitudes of a row, and moving its signs to the weights would be one
// step in four. So the panel holds each word four times, with its second and fourth codes negated or not, and a row
// picks by whether the signs differ within each pair. The pair's first sign goes in with the widening.
struct SignedPanel {
  static constexpr int kFewestRows = 8;
  __m256i codes[kRunWords][4][kTileVectors];
  Floats scale[kTileVectors];

  // False if a code is -128, which has no negative. ggml writes none.
  template <class Block>
  INLINE bool decode(const Block& block, int run) {
    static_assert(Block::kZero == 128 && Block::kGroup == kRun && !Block::kHasBase);
    __m256i magnitudes = {};
    ROLLED for (int v = 0; v < kTileVectors; ++v) {
      UNROLL for (int word = 0; word < kRunWords; ++word) {
        const __m256i four = __m256i(block.codes(run, word, v * kLanes) ^ 0x80808080);
        const __m256i both = _mm256_sign_epi8(four, _mm256_set1_epi32(0xff01ff01));
        codes[word][0][v] = four;
        codes[word][1][v] = _mm256_blend_epi16(four, both, 0x55);
        codes[word][2][v] = _mm256_blend_epi16(four, both, 0xaa);
        codes[word][3][v] = both;
        magnitudes |= _mm256_abs_epi8(four);
      }
      scale[v] = block.scale(run, v * kLanes);
    }
    return !_mm256_movemask_epi8(magnitudes);
  }

  __attribute__((noinline)) void multiply(const Int8Run* x, uint64_t rows, float* sums) const {
    Row even, odd;  // each is made a row ahead, so that no load waits for its store
    even.take(*x);
    ROLLED for (; rows >= 2; rows -= 2, x += 2, sums += 2 * kTile) {
      odd.take(x[1]);
      multiply_row(even, splat(x[0].scale), sums);
      even.take(x[rows > 2 ? 2 : 1]);
      multiply_row(odd, splat(x[1].scale), sums + kTile);
    }
    if (rows) multiply_row(even, splat(x->scale), sums);
  }

 private:
  struct Row {
    alignas(32) int32_t magnitudes[kRunWords], signs[kRunWords];
    uint32_t offsets[kRunWords];  // in bytes, of the copy of each word

    INLINE void take(const Int8Run& x) {
      constexpr int kCopy = sizeof codes[0][0];
      const __m256i run = load<__m256i>(x.codes), firsts = _mm256_slli_epi16(run, 8);
      store(magnitudes, _mm256_abs_epi8(run));
      store(signs, _mm256_srai_epi16(firsts, 15) | _mm256_set1_epi16(1));
      store(offsets, _mm256_madd_epi16(_mm256_srli_epi16(run ^ firsts, 15), _mm256_set1_epi32(2 * kCopy << 16 | kCopy)));
    }
  };

  INLINE void multiply_row(const Row& x, Floats x_scale, float* sums) const {
    asm("" : : "r"(&x) : "memory");  // a broadcast from memory takes no vector unit
    __m256i dots[kTileVectors];
    UNROLL for (int word = 0; word < kRunWords; ++word) {
      const char* copy = reinterpret_cast<const char*>(codes) + x.offsets[word];
      asm("" : "+r"(copy));  // so that the rest of each address is a constant
      const __m256i* w = reinterpret_cast<const __m256i*>(copy + word * sizeof codes[0]);
      const __m256i magnitudes = _mm256_set1_epi32(x.magnitudes[word]), signs = _mm256_set1_epi32(x.signs[word]);
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const __m256i sum = _mm256_madd_epi16(_mm256_maddubs_epi16(magnitudes, w[v]), signs);
        dots[v] = settled(word ? _mm256_add_epi32(dots[v], sum) : sum);
      }
    }
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      float* out = sums + v * kLanes;
      store(out, fma(to_floats(Ints(dots[v])) * scale[v], x_scale, load<Floats>(out)));
    }
  }
};

template <class Block, class Run = DecodedRun<Block>, int Room = (128 >> Block::kBits)>
using PanelOf = std::conditional_t<
    Block::kBits == 8, SignedPanel,
    NarrowPanel<Run::kGroups, (Room < Run::kWords ? Room : Run::kWords), Block::kZero != 0, Block::kHasBase>>;

template <class Block>
INLINE bool multiply_as_panel(const Block& block, int run, const Int8Run* x, uint64_t rows, float* sums) {
  PanelOf<Block> panel;
  if (rows < panel.kFewestRows || !panel.decode(block, run)) return false;
  panel.multiply(x, rows, sums);
  return true;
}

}  // namespace
}  // namespace jaxir
