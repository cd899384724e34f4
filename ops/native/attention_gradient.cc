// The gradient of attention within whole sequences. A task takes one head of one sequence, and computes the
// weights of a block of queries again when it needs them.
#include <algorithm>

#include "kernels.h"
#include "threads.h"

namespace jaxir {
namespace {

constexpr int kBlock = 8 * kGroupRows;

struct Matrix {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
};

// Each number has its own memory in a thread.
template <int Number>
Matrix zeros(int64_t rows, int64_t stride) {
  thread_local Scratch scratch;
  float* data = scratch.take<float>(rows * stride);
  std::fill_n(data, rows * stride, 0.f);
  return {data, stride};
}

int64_t whole_bands(int64_t size) { return ceil_div(size, kBand) * kBand; }

void run_head(const AttentionGradient& op, int64_t sequence, int64_t head) {
  const Kernels& isa = kernels();
  const int64_t base = sequence * op.span, kv_head = head / (op.heads / op.kv_heads);
  const int64_t key_width = whole_bands(op.key_dim), value_width = whole_bands(op.value_dim);
  const int64_t room = whole_bands(op.span) + 16;  // for a last group to overhang, and so that rows do not alias
  const auto at = [&](int64_t row) { return (base + row) * op.heads + head; };

  const Matrix k = zeros<0>(room, key_width), by_k = zeros<1>(room, key_width), by_v = zeros<2>(room, value_width);
  const Matrix k_across = zeros<3>(op.key_dim, room), v_across = zeros<4>(op.value_dim, room);
  for (int64_t row = 0; row < op.span; ++row) {
    if (op.own[base + row] < 0) continue;
    const int64_t from = (base + row) * op.kv_heads + kv_head;
    for (int64_t i = 0; i < op.key_dim; ++i) k[row][i] = k_across[i][row] = op.k[from * op.key_dim + i];
    for (int64_t i = 0; i < op.value_dim; ++i) v_across[i][row] = op.v[from * op.value_dim + i];
  }

  const Matrix scores = zeros<5>(kBlock, room), slopes = zeros<6>(kBlock, room);
  for (int64_t block = 0; block < op.span; block += kBlock) {
    const int64_t count = std::min<int64_t>(kBlock, op.span - block), entry = base + block;
    const Matrix q = zeros<7>(kBlock, key_width), by_q = zeros<8>(kBlock, key_width);
    const Matrix by_out = zeros<9>(kBlock, value_width);
    int64_t start = op.span, end = 0;
    for (int64_t r = 0; r < count; ++r) {
      if (op.own[entry + r] < 0) continue;
      for (int64_t i = 0; i < op.key_dim; ++i) q[r][i] = op.q[at(block + r) * op.key_dim + i] * op.scale;
      std::copy_n(op.slopes + at(block + r) * op.value_dim, op.value_dim, by_out[r]);
      start = std::min<int64_t>(start, op.prefix[entry + r] > 0 ? 0 : std::max(op.first[entry + r], 0));
      end = block + r + 1;
    }
    if (start < end) {
      start = start / kBand * kBand;
      const int64_t keys = whole_bands(end) - start;
      for (int64_t r = 0; r < kBlock; ++r) {
        for (const Matrix& each : {scores, slopes}) std::fill_n(each[r] + start, keys + kGroupRows, 0.f);
      }
      float *weights = scores[0] + start, *by_scores = slopes[0] + start;
      isa.multiply_floats({q[0], key_width, 1, k_across[0] + start, room, weights, room, count, op.key_dim, keys});
      isa.multiply_floats(
          {by_out[0], value_width, 1, v_across[0] + start, room, by_scores, room, count, op.value_dim, keys});
      for (int64_t r = 0; r < count; ++r) {
        isa.softmax_gradient({scores[r], slopes[r], start, start + keys, op.own[entry + r], op.first[entry + r],
                              op.prefix[entry + r], op.softcap, op.sink_logits ? op.sink_logits + head : nullptr});
      }
      isa.multiply_floats({by_scores, room, 1, k[start], key_width, by_q[0], key_width, count, keys, key_width});
      isa.multiply_floats({by_scores, 1, room, q[0], key_width, by_k[start], key_width, keys, count, key_width});
      isa.multiply_floats(
          {weights, 1, room, by_out[0], value_width, by_v[start], value_width, keys, count, value_width});
    }
    for (int64_t r = 0; r < count; ++r) {
      for (int64_t i = 0; i < op.key_dim; ++i) op.by_q[at(block + r) * op.key_dim + i] = by_q[r][i] * op.scale;
    }
  }
  for (int64_t row = 0; row < op.span; ++row) {
    std::copy_n(by_k[row], op.key_dim, op.by_k + at(row) * op.key_dim);
    std::copy_n(by_v[row], op.value_dim, op.by_v + at(row) * op.value_dim);
  }
}

}  // namespace

void run(const AttentionGradient& op) {
  parallel_for(op.sequences * op.heads, true, [&](int64_t task) { run_head(op, task / op.heads, task % op.heads); });
}

}  // namespace jaxir
