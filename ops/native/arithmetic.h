// Vector arithmetic that the kernels share.
#pragma once

namespace jaxir {
namespace {

constexpr float kInfinity = __builtin_inff();
constexpr float kRounder = 0x1.8p23f;  // adding it rounds to an integer, left in the low bits

INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats magnitude(Floats x) { return Floats(Words(x) & 0x7fffffff); }
INLINE Floats load_bfloats(const void* from) { return Floats(load_shorts(from) << 16); }

// e^x for x <= 0, within about an ulp, and exactly 0 below -87.
INLINE Floats exp_negative(Floats x) {
  const Floats shifted = fma(x, splat(1.44269504f), splat(kRounder));
  const Floats n = shifted - kRounder;
  const Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));  // x - n ln 2
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
  Floats sum = splat(1.f / 5040);
  UNROLL for (const float term : kTaylor) sum = fma(sum, r, splat(term));
  return x < -87.f ? Floats{} : sum * Floats((Words(shifted) + 127) << 23);
}

INLINE Floats tanh(Floats x) {
  const Floats e = exp_negative(-2.f * magnitude(x)), square = x * x;
  const Floats large = Floats(Words((1.f - e) / (1.f + e)) | (Words(x) & 0x80000000));
  // Near zero, 1 - e cancels; the series does not.
  constexpr float kTaylor[] = {-17.f / 315, 2.f / 15, -1.f / 3, 1};
  Floats sum = splat(62.f / 2835);
  UNROLL for (const float term : kTaylor) sum = fma(sum, square, splat(term));
  return square < 0.0625f ? x * sum : large;
}

// sums[row][0 .. 32) += a[row][0 .. 8) times the 8 x 32 values that weight(k, column) loads.
//
// The weights are decoded once and stay in registers while the rows pass by. Each row takes the same
// steps however many there are, so its result does not depend on the others.
template <class Weight>
INLINE void multiply_strip(const Weight& weight, const float* a, int64_t a_stride, float* sums,
                           int64_t sums_stride, int64_t rows) {
  UNROLL for (int start = 0; start < kStrip; start += kFloatDepth) {
    for (int column = 0; column < kTile; column += 2 * kLanes) {
      Floats w[kFloatDepth][2];
      UNROLL for (int k = 0; k < kFloatDepth; ++k) {
        w[k][0] = weight(start + k, column);
        w[k][1] = weight(start + k, column + kLanes);
      }
      for (int64_t row = 0; row < rows; ++row) {
        const float* x = a + row * a_stride + start;
        Floats left = w[0][0] * x[0], right = w[0][1] * x[0];
        UNROLL for (int k = 1; k < kFloatDepth; ++k) {
          left = fma(w[k][0], splat(x[k]), left);
          right = fma(w[k][1], splat(x[k]), right);
        }
        float* sum = sums + row * sums_stride + column;
        store(sum, load<Floats>(sum) + left);
        store(sum + kLanes, load<Floats>(sum + kLanes) + right);
      }
    }
  }
}

// sums[row][0 .. kBand) += x[row * row_step + k * depth_step] * panel[k][0 .. kBand), for kGroupRows rows and
// every k below `depth`. The sums stay in registers, which suits many rows better than `multiply_strip`.
INLINE void multiply_group(const float* x, int64_t row_step, int64_t depth_step, const float* panel,
                           int64_t panel_stride, int64_t depth, float* sums, int64_t sums_stride) {
  ROLLED for (int column = 0; column < kBand; column += 2 * kLanes) {
    Floats left[kGroupRows] = {}, right[kGroupRows] = {};
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; ++k) {
      const float* weights = panel + k * panel_stride + column;
      const Floats first = load<Floats>(weights), second = load<Floats>(weights + kLanes);
      UNROLL for (int row = 0; row < kGroupRows; ++row) {
        const Floats value = splat(x[row * row_step + k * depth_step]);
        left[row] = fma(first, value, left[row]);
        right[row] = fma(second, value, right[row]);
      }
    }
    UNROLL for (int row = 0; row < kGroupRows; ++row) {
      float* sum = sums + row * sums_stride + column;
      store(sum, load<Floats>(sum) + left[row]);
      store(sum + kLanes, load<Floats>(sum + kLanes) + right[row]);
    }
  }
}

}  // namespace
}  // namespace jaxir
