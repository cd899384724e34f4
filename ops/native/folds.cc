// The recurrences. A task takes a part of one sequence's state through all of that sequence's rows.
#include <algorithm>
#include <vector>

#include "kernels.h"
#include "threads.h"

namespace jaxir {
namespace {

constexpr int64_t kChannels = 256;  // of a convolution, in one task

void clear_padding(const Fold& op, int64_t width) {
  for (int64_t row = 0; row < op.rows; ++row) {
    if (op.sequence[row] < 0 || op.sequence[row] >= op.batch) std::fill_n(op.out + row * width, width, 0.f);
  }
}

// Those that have rows. The state may have hundreds more, which are not touched.
std::vector<int32_t> sequences_of(const Fold& op) {
  std::vector<int32_t> found;
  for (int64_t row = 0; row < op.rows; ++row) {
    if (op.sequence[row] >= 0 && op.sequence[row] < op.batch) found.push_back(op.sequence[row]);
  }
  std::sort(found.begin(), found.end());
  found.erase(std::unique(found.begin(), found.end()), found.end());
  return found;
}

void convolve(const Convolution& op, int64_t sequence, int64_t first) {
  const int64_t count = std::min(kChannels, op.channels - first), taps = op.past + 1;
  const int64_t start = (sequence * op.layers + op.layer) * op.past * op.channels + first;
  thread_local Scratch scratch;
  float* filters = scratch.take<float>(2 * taps * kChannels);
  float* ring = filters + taps * kChannels;
  int64_t seen = 0;
  const auto input = [&](int64_t tap) { return ring + (seen + tap) % taps * kChannels; };

  for (int64_t tap = 0; tap < taps; ++tap) {
    for (int64_t c = 0; c < count; ++c) filters[tap * kChannels + c] = op.weight[(first + c) * taps + tap];
    if (tap < op.past) std::copy_n(op.before + start + tap * op.channels, count, input(tap));
  }
  for (int64_t row = 0; row < op.rows; ++row) {
    if (op.sequence[row] != sequence) continue;
    std::copy_n(op.x + row * op.channels + first, count, input(op.past));
    float* __restrict out = op.out + row * op.channels + first;
    std::fill_n(out, count, 0.f);
    for (int64_t tap = 0; tap < taps; ++tap) {
      const float *filter = filters + tap * kChannels, *x = input(tap);
      for (int64_t c = 0; c < count; ++c) out[c] += filter[c] * x[c];
    }
    ++seen;
  }
  for (int64_t tap = 0; op.after && tap < op.past; ++tap) {
    std::copy_n(input(tap), count, op.after + start + tap * op.channels);
  }
}

}  // namespace

void run(const Convolution& op) {
  const int64_t parts = ceil_div(op.channels, kChannels);
  clear_padding(op, op.channels);
  const auto sequences = sequences_of(op);
  parallel_for(sequences.size() * parts, op.rows * op.channels > 2048,
               [&](int64_t task) { convolve(op, sequences[task / parts], task % parts * kChannels); });
}

void run(const DeltaRule& op) {
  const auto fold = kernels().delta_rule;
  const int64_t size = op.key_dim * op.value_dim;
  clear_padding(op, op.heads * op.value_dim);
  const auto sequences = sequences_of(op);
  parallel_for(sequences.size() * op.heads, op.rows * op.heads * size > 32768, [&](int64_t task) {
    thread_local Scratch scratch;
    const int64_t sequence = sequences[task / op.heads], head = task % op.heads;
    const int64_t start = ((sequence * op.layers + op.layer) * op.heads + head) * size;
    fold(op, {sequence, head, op.before + start, op.after ? op.after + start : scratch.take<float>(size)});
  });
}

}  // namespace jaxir
