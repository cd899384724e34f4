// The searches of sampling.py whose cost depends on the data. A block takes a row, and leaves if it is not wanted.
#pragma once

#include "common.cuh"

// The least rank, that is the bits of a magnitude, up to which the weights reach what is needed. It is found from its
// top digit down, by a histogram for each.
template <int kThreads>
struct Cut {
  static constexpr int kBins = 2048, kShare = kBins / kWarp;

  const float* scaled;  // [batch, vocab]
  const int* weights;   // likewise, or null for ones
  const int* needed;
  const u8* wanted;
  int vocab;
  int* out;

  struct Shared {
    int bins[kBins], cut, left;
  };

  void run() const {
    Shared& memory = shared<Shared>();
    const i64 row = blockIdx.x;
    if (threadIdx.x == 0) memory.cut = 0, memory.left = needed[row];
    for (int shift = 22; shift >= 0 && wanted[row]; shift -= 11) {
      for (int bin = threadIdx.x; bin < kBins; bin += kThreads) memory.bins[bin] = 0;
      __syncthreads();
      const u32 found = memory.cut;
#pragma unroll 4
      for (int id = threadIdx.x; id < vocab; id += kThreads) {
        const u32 digits = __float_as_uint(fabsf(scaled[row * vocab + id])) >> shift;
        const int weight = weights ? weights[row * vocab + id] : 1;
        if (weight && digits / kBins == found) atomicAdd(memory.bins + digits % kBins, weight);
      }
      __syncthreads();
      if (warp() == 0) choose_digit(memory);
      __syncthreads();
    }
    if (threadIdx.x == 0) out[row] = memory.cut & 0x7fffffff;
  }

  // The last digit, if the weights never suffice.
  static void choose_digit(Shared& memory) {
    int mine = 0, left = memory.left;
    for (int i = 0; i < kShare; ++i) mine += memory.bins[lane() * kShare + (i + lane()) % kShare];
    int digit = 0;
    for (int sum; digit + kShare < kBins && (sum = shuffle(mine, digit / kShare)) < left; digit += kShare) left -= sum;
    for (; digit + 1 < kBins && memory.bins[digit] < left; ++digit) left -= memory.bins[digit];
    if (lane() == 0) memory.cut = u32(memory.cut) * kBins + digit, memory.left = left;
  }
};

// The ids of a row's best logits, in order, with ties to the lower id. Each thread keeps the best of its own ids, and
// looks for its next when that one is taken.
template <int kThreads>
struct TopIds {
  const float* logits;  // [batch, vocab]
  const u8* wanted;     // one for all rows
  int vocab, count;
  int* out;  // [batch, count]

  struct Entry {
    int rank, id;
    bool beats(const Entry& other) const { return rank > other.rank || (rank == other.rank && id < other.id); }
  };

  void run() const {
    int* ids = out + i64(blockIdx.x) * count;
    if (!*wanted) {
      for (int i = threadIdx.x; i < count; i += kThreads) ids[i] = 0;
      return;
    }
    auto& leaders = shared<Entry[kThreads / kWarp]>();
    Entry mine = best_after({0x7fffffff, -1});
    for (int i = 0; i < count; ++i) {
      const Entry leader = best_of_lanes(mine);
      if (lane() == 0) leaders[warp()] = leader;
      __syncthreads();
      const Entry winner = best_of_lanes(leaders[lane() % (kThreads / kWarp)]);
      __syncthreads();
      if (winner.id == mine.id) ids[i] = mine.id, mine = best_after(mine);
    }
  }

  Entry best_after(const Entry& taken) const {
    Entry best = {-0x7fffffff - 1, vocab};
#pragma unroll 8
    for (int id = threadIdx.x; id < vocab; id += kThreads) {
      const int bits = __float_as_uint(logits[i64(blockIdx.x) * vocab + id]);
      const Entry entry = {bits < 0 ? bits ^ 0x7fffffff : bits, id};
      if (taken.beats(entry) && entry.beats(best)) best = entry;
    }
    return best;
  }

  static Entry best_of_lanes(Entry entry) {
#pragma unroll
    for (int bit = 1; bit < kWarp; bit *= 2) {
      const Entry other = {shuffle(entry.rank, lane() ^ bit), shuffle(entry.id, lane() ^ bit)};
      if (other.beats(entry)) entry = other;
    }
    return entry;
  }
};
