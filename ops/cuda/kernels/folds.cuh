// The recurrences of fold.py. A thread keeps its share of one sequence's state in registers, and takes that
// sequence's rows in order. The last index along the grid's z is not a sequence: it writes the zeros of padding.
#pragma once

#include "common.cuh"

constexpr int kWarps = 4, kThreads = kWarps * kWarp;

struct Fold {
  const float* before;  // [batch, layers, ...]
  float* after;         // the same memory, or null to leave the state as it was
  const int *layer, *sequence;
  int batch, layers, rows;

  bool pads() const { return blockIdx.z == min(batch, rows); }
  i64 start(i64 size) const { return (i64(max(own(), 0)) * layers + clamp(*layer, layers)) * size; }

  // With fewer rows than sequences, as in an engine's slots, the grid has an index for each row instead, which takes
  // the sequence that begins there. -1 for none, and `batch` for padding.
  int own() const {
    if (pads()) return batch;
    if (rows >= batch) return blockIdx.z;
    const int mine = sequence[blockIdx.z];
    bool earlier = false;
    for (int row = lane(); row < int(blockIdx.z); row += kWarp) earlier |= sequence[row] == mine;
    return ballot(earlier) || !within(mine, batch) ? -1 : mine;
  }

  // `read` runs before the sequence's first row and `write` after its last, so an idle one costs no traffic.
  template <class Read, class Update, class Write>
  void over_rows(Read read, Update update, Write write) const {
    const int mine = own();
    bool begun = false;
    const auto is_mine = [&](int row) { return (within(sequence[row], batch) ? sequence[row] : batch) == mine; };
    for_each_wanted(rows, is_mine, [&](i64 row) {
      if (!begun && !pads()) read();
      begun = true;
      update(row);
    });
    if (begun && after && !pads()) write();
  }
};

// A thread takes a channel. The state is [kPast, channels].
template <int kPast>
struct Convolution {
  Fold fold;
  const float *x, *weight;  // [rows, channels] and [channels, kPast + 1]
  int channels;
  float* out;

  void run() const {
    const int index = blockIdx.x * kThreads + threadIdx.x, channel = min(index, channels - 1);
    const i64 start = fold.start(i64(kPast) * channels) + channel;
    float window[kPast + 1] = {};
    const auto read = [&] {
#pragma unroll
      for (int i = 0; i < kPast; ++i) window[i] = fold.before[start + i * channels];
    };
    const auto update = [&](i64 row) {
      window[kPast] = x[row * channels + channel];
      float sum = 0;
#pragma unroll
      for (int i = 0; i <= kPast; ++i) sum += weight[channel * (kPast + 1) + i] * window[i];
#pragma unroll
      for (int i = 0; i < kPast; ++i) window[i] = window[i + 1];
      if (index < channels) out[row * channels + channel] = fold.pads() ? 0 : sum;
    };
    fold.over_rows(read, update, [&] {
#pragma unroll
      for (int i = 0; i < kPast; ++i) {
        if (index < channels) fold.after[start + i * channels] = window[i];
      }
    });
  }
};

// [rows, heads, width]. With fewer heads than the state, each serves a run of neighbours; a width of 1 serves all keys.
struct Term {
  const float* data;
  int heads, width;

  float at(i64 row, int index, int state_heads) const {
    return (data + (row * heads + blockIdx.y / (state_heads / heads)) * width)[width > 1 ? index : 0];
  }
};

// The state is [heads, kKeys, values]. Its columns do not mix, so each goes to `kLanes` lanes of one warp, which
// need no barrier. The grid is (columns, heads, sequences).
template <int kKeys, int kLanes, bool kErases>
struct DeltaRule {
  static constexpr int kColumns = kWarp / kLanes, kHeld = ceil_div(kKeys, kLanes);

  Fold fold;
  Term value, decay, probe, erase, key, query;
  int heads, values;
  float* out;

  template <class Visit>
  static void for_keys(Visit visit) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int k = i * kLanes + lane() / kColumns;
      if (kKeys % kLanes == 0 || k < kKeys) visit(i, k);
    }
  }

  void run() const {
    const int index = (blockIdx.x * kWarps + warp()) * kColumns + lane() % kColumns, column = min(index, values - 1);
    const i64 start = fold.start(i64(heads) * kKeys * values) + i64(blockIdx.y) * kKeys * values + column;
    float state[kHeld] = {};
    const auto read = [&] { for_keys([&](int i, int k) { state[i] = fold.before[start + k * values]; }); };
    const auto update = [&](i64 row) {
      const i64 head = row * heads + blockIdx.y;
      const float written = value.at(row, column, heads);
      float held = 0, recalled = 0;
      if (kErases) {
        for_keys([&](int i, int k) { held += probe.at(row, k, heads) * state[i]; });
        held = sum_lanes<kColumns>(held);
      }
      for_keys([&](int i, int k) {
        state[i] *= decay.at(row, k, heads);
        if (kErases) state[i] += erase.at(row, k, heads) * held;
        state[i] += key.at(row, k, heads) * written;
        recalled += query.at(row, k, heads) * state[i];
      });
      recalled = sum_lanes<kColumns>(recalled);
      if (index < values && lane() < kColumns) out[head * values + column] = fold.pads() ? 0 : recalled;
    };
    fold.over_rows(read, update, [&] {
      if (index < values) for_keys([&](int i, int k) { fold.after[start + k * values] = state[i]; });
    });
  }
};
