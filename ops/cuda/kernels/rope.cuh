// Rotary position embedding. The grid is (rows, elements of the queries and then the keys).
#pragma once

#include "common.cuh"

template <int kThreads>
struct Rope {
  const float *q, *k;  // [rows, heads or kv_heads, head_dim]
  const int* positions;
  const float *frequencies, *magnitude;
  int frequency_rows, pairs, heads, kv_heads, head_dim;
  bool interleaved;
  float *q_out, *k_out;

  void run() const {
    const i64 row = blockIdx.x;
    const int element = blockIdx.y * kThreads + threadIdx.x, head = element / head_dim, dim = element % head_dim;
    if (head >= heads + kv_heads) return;
    const i64 start = (head < heads ? row * heads + head : row * kv_heads + head - heads) * head_dim;
    const float* x = (head < heads ? q : k) + start;
    float value = x[dim];
    if (dim < 2 * pairs) {
      const int pair = interleaved ? dim / 2 : dim % pairs, apart = interleaved ? 1 : pairs;
      float sine, cosine;
      sincosf(positions[row] * frequencies[row % frequency_rows * pairs + pair], &sine, &cosine);
      const float other = dim / apart % 2 ? x[dim - apart] : -x[dim + apart];
      value = value * (cosine * *magnitude) + other * (sine * *magnitude);
    }
    (head < heads ? q_out : k_out)[start + dim] = value;
  }
};
