// The ops that treat each row alone: norms and rotary positions.
#include <algorithm>
#include <cmath>

#include "kernels.h"
#include "threads.h"

namespace jaxir {
namespace {

// Turn the pairs (x[j * Step], x[j * Step + gap]).
template <int Step>
void rotate(const float* __restrict x, const float* cos, const float* sin, int64_t pairs, int64_t gap,
            float* __restrict out) {
  for (int64_t j = 0; j < pairs; ++j) {
    const float a = x[j * Step], b = x[j * Step + gap];
    out[j * Step] = a * cos[j] - b * sin[j];
    out[j * Step + gap] = a * sin[j] + b * cos[j];
  }
}

}  // namespace

void run(const Norm& op) {
  const auto norm = kernels().norm;
  parallel_for(op.rows, op.rows * op.width > 32768, [&](int64_t row) { norm(op, row); });
}

void run(const Rope& op) {
  parallel_for(op.rows, op.rows > 16, [&](int64_t row) {
    thread_local Scratch scratch;
    float* cos = scratch.take<float>(2 * op.pairs);
    float* sin = cos + op.pairs;
    const float* frequencies = op.frequencies + (op.frequencies_per_row ? row * op.pairs : 0);
    for (int64_t j = 0; j < op.pairs; ++j) {
      const float angle = float(op.positions[row]) * frequencies[j];
      cos[j] = std::cos(angle) * op.magnitude;
      sin[j] = std::sin(angle) * op.magnitude;
    }
    for (int side = 0; side < 2; ++side) {
      for (int64_t head = row * op.heads[side]; head < (row + 1) * op.heads[side]; ++head) {
        const float* x = op.x[side] + head * op.head_dim;
        float* out = op.out[side] + head * op.head_dim;
        if (op.interleaved) {
          rotate<2>(x, cos, sin, op.pairs, 1, out);
        } else {
          rotate<1>(x, cos, sin, op.pairs, op.pairs, out);
        }
        std::copy(x + 2 * op.pairs, x + op.head_dim, out + 2 * op.pairs);
      }
    }
  });
}

}  // namespace jaxir
