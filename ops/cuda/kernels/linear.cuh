// Rows times packed matrices, on the tensor cores. The matrix is mma's left operand, so a tile has only 8 rows.
#pragma once

#include "stacks.cuh"

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kStep = 4 * kRun;  // columns that a warp takes at a time: a run for each of a row's four lanes

// The rows to multiply: x, its RMS norm if there are gains, or silu(x) * up.
template <int kColumns>
struct Rows {
  static constexpr int kPadded = ceil_div(kColumns, kStep) * kStep;

  const float *x, *up;  // [rows, kColumns]
  const float* gains;   // [members, kColumns]
  const int* member;
  int members;
  const float* eps;

  // The block writes a row as bf16. In each step, the first pieces of its four runs lie together, then the second
  // ones `stride` later, and so on, since lanes read them in that order.
  void write(i64 row, u16* to, int stride, float (&squares)[kWarps]) const {
    const float shrink = gains ? 1 / sqrtf(sum_of_squares(row, squares) / kColumns + *eps) : 1;
#pragma unroll 2
    for (int column = threadIdx.x * 8; column < kPadded; column += kThreads * 8) {
      auto values = piece(x, row, column);
      if (gains || up) {
        const auto factors = gains ? piece(gains, clamp(*member, members), column) : piece(up, row, column);
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = (up ? silu(values[i]) : values[i] * shrink) * factors[i];
      }
      Vector<u32, 4> pairs;
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = pair_of(values[2 * i], values[2 * i + 1]);
      store(to + (column / kStep * 4 + column % kRun / 8) * stride + column % kStep / kRun * 8, pairs);
    }
  }

  static float silu(float value) { return __fdividef(value, 1 + __expf(-value)); }

  static Vector<float, 8> piece(const float* array, i64 row, int column) {
    if (kColumns % 8 == 0 && column < kColumns) return load<float, 8>(array + row * kColumns + column);
    Vector<float, 8> values;
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = kColumns % 8 && column + i < kColumns ? array[row * kColumns + column + i] : 0;
    return values;
  }

  float sum_of_squares(i64 row, float (&squares)[kWarps]) const {
    float sum = 0;
#pragma unroll 2
    for (int column = threadIdx.x * 8; column < kColumns; column += kThreads * 8) {
      const auto values = piece(x, row, column);
#pragma unroll
      for (int i = 0; i < 8; ++i) sum += values[i] * values[i];
    }
    sum = sum_lanes(sum);
    if (lane() == 0) squares[warp()] = sum;
    __syncthreads();
    sum = 0;
    for (const float each : squares) sum += each;
    return sum;
  }
};

// Prepared rows are interleaved by eights, so that a tile's piece is one stretch of memory.
constexpr int kPreparedStride = 8 * kRun;
constexpr i64 prepared_start(int row, int padded) { return i64(row / 8) * 8 * padded + row % 8 * kRun; }

// A block for each row, which it writes as bf16, and then one for each choice, which lists its rows. Padding is the
// last choice.
template <int kColumns>
struct Prepare {
  Rows<kColumns> rows;
  const int* choice;
  int count, choices;
  u16* prepared;
  int* lists;  // [choices + 1, count + 1]: how many rows, and which

  void run() const {
    if (blockIdx.x < count) {
      rows.write(blockIdx.x, prepared + prepared_start(blockIdx.x, rows.kPadded), kPreparedStride, shared<float[kWarps]>());
    } else if (warp() == 0) {
      const int mine = blockIdx.x - count;
      int* list = lists + i64(mine) * (count + 1);
      int listed = 0;
#pragma unroll 4
      for (int row = lane(); row - lane() < count; row += kWarp) {
        const bool wanted = row < count && (within(choice[row], choices) ? choice[row] : choices) == mine;
        const u32 found = ballot(wanted);
        if (wanted) list[1 + listed + __popc(found & ((1u << lane()) - 1))] = row;
        listed += __popc(found);
      }
      if (lane() == 0) list[0] = listed;
    }
  }
};

// The grid is (batches of rows, bands of outputs, choices + 1). A batch is `kTiles` tiles of 8 listed rows. A warp
// takes 16 outputs; `kAcross` warps lie side by side in a band, and the others share the columns with them.
//
// With no tiles, each block prepares one row for itself, with that row's choice, which saves a launch.
template <int kColumns, int kTiles, int kAcross, class Matrices>
struct Product {
  static constexpr bool kAlone = kTiles == 0;
  static constexpr int kBatch = kAlone ? 8 : 8 * kTiles, kBand = 16 * kAcross, kAlong = kWarps / kAcross;
  static constexpr int kPadded = Rows<kColumns>::kPadded, kSteps = kPadded / kStep;

  Rows<kColumns> rows;
  const int* choice;
  const u16* prepared;
  const int* lists;
  int count;
  Matrices stacks;

  struct Shared {
    alignas(16) u16 row[kAlone ? kPadded : 8];
    float squares[kWarps];
    float sums[kAlong][kBatch][kBand + 4];  // the spare ones spread them over the banks
  };
  using Sums = float[kBatch / 8][4];

  struct Batch {
    const int* listed;
    int size;
    int row(int index) const { return kAlone ? blockIdx.x : listed[min(index, size - 1)]; }
  };

  void run() const {
    const int chosen = kAlone ? choice[blockIdx.x] : blockIdx.z;
    const int* list = kAlone ? nullptr : lists + i64(chosen) * (count + 1);
    const int size = kAlone ? 1 : list[0];
#pragma unroll 1
    for (int start = kAlone ? 0 : blockIdx.x * kBatch; start < size; start += gridDim.x * kBatch) {
      const Batch batch = {kAlone ? nullptr : list + 1 + start, min(size - start, kBatch)};
      Sums sums = {};
      if (within(chosen, stacks.choices)) {
        stacks.open(blockIdx.y, chosen, [&](const Part& part, const auto& matrix) { multiply(part, matrix, batch, sums); });
      }
      const Part part = stacks.part(blockIdx.y);
      write(part, stacks.scale(part, chosen), batch, sums);
    }
  }

  static int first_output(const Part& part) { return (blockIdx.y - part.first_block) * kBand; }
  static int output_of_lane(int half) { return warp() % kAcross * 16 + half * 8 + lane() / 4; }

  template <class Matrix>
  void multiply(const Part& part, const Matrix& matrix, const Batch& batch, Sums& sums) const {
    // Steps that are fetched ahead, to cover memory's latency, as far as there are registers.
    constexpr int kAhead = Matrix::kWords <= 10 && kTiles <= 2 && kSteps > 2 * kAlong ? 2 : 1;
    constexpr int kStride = kAlone ? kRun : kPreparedStride;
    const int t = lane() % 4, along = warp() / kAcross;
    struct Runs {
      typename Matrix::Run upper, lower;
    };
    const auto fetch = [&](Runs& runs, int step) {
      const auto run = [&](int half) {
        return matrix.fetch(min(first_output(part) + output_of_lane(half), part.outputs - 1), 4 * step + t);
      };
      if (step < kSteps) runs = {run(0), run(1)};
    };
    Runs ahead[kAhead] = {};
#pragma unroll
    for (int i = 0; i < kAhead; ++i) fetch(ahead[i], along + i * kAlong);

    const u16* x = kAlone ? shared<Shared>().row : prepared;
    if constexpr (kAlone) {
      rows.write(blockIdx.x, shared<Shared>().row, kStride, shared<Shared>().squares);
      __syncthreads();
    }
    u32 starts[kBatch / 8] = {};  // in pieces
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) starts[tile] = prepared_start(batch.row(8 * tile + lane() / 4), kPadded) / 8;

#pragma unroll 1
    for (int round = along; round < kSteps; round += kAhead * kAlong) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int step = round + i * kAlong;
        if (step >= kSteps) break;
        const Runs runs = ahead[i];
        fetch(ahead[i], step + kAhead * kAlong);
#pragma unroll
        for (int piece = 0; piece < 4; ++piece) {
          absorb(runs.upper.piece(piece), runs.lower.piece(piece), x + (4 * step + piece) * kStride + 8 * t, starts, sums);
        }
      }
    }
  }

  static void absorb(const Vector<u32, 4>& upper, const Vector<u32, 4>& lower, const u16* x, const u32* starts,
                     Sums& sums) {
#pragma unroll
    for (int tile = 0; tile < kBatch / 8; ++tile) {
      const auto b = load<u32, 4>(x + 8 * i64(starts[tile]));
      mma(sums[tile], {upper[0], lower[0], upper[1], lower[1]}, {b[0], b[1]});
      mma(sums[tile], {upper[2], lower[2], upper[3], lower[3]}, {b[2], b[3]});
    }
  }

  // Adds up the warps that shared the columns, in their order.
  static void write(const Part& part, float scale, const Batch& batch, const Sums& sums) {
    auto& shares = shared<Shared>().sums;
#pragma unroll
    for (int i = 0; i < kBatch / 2; ++i) {
      shares[warp() / kAcross][i / 4 * 8 + lane() % 4 * 2 + i % 2][output_of_lane(i / 2 % 2)] = sums[i / 4][i % 4];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < batch.size * kBand; i += kThreads) {
      const int row = i / kBand, output = first_output(part) + i % kBand;
      if (output >= part.outputs) continue;
      float sum = 0;
#pragma unroll
      for (int along = 0; along < kAlong; ++along) sum += shares[along][row][i % kBand];
      sum *= scale;
      const i64 at = i64(batch.row(row)) * part.outputs + output;
      part.out[at] = part.residual ? part.residual[at] + sum : sum;
    }
    __syncthreads();
  }
};

// One matrix as bf16, with its rows padded to whole runs. A thread takes a run.
template <class Matrices>
struct Widen {
  Matrices stacks;
  u16* out;

  void run() const {
    const int runs = ceil_div(stacks.columns, kRun), index = blockIdx.x * kThreads + threadIdx.x;
    stacks.open(0, 0, [&](const Part& part, const auto& matrix) {
      if (index >= part.outputs * runs) return;
      const auto run = matrix.fetch(index / runs, index % runs);
#pragma unroll
      for (int piece = 0; piece < 4; ++piece) store(out + i64(index) * kRun + 8 * piece, run.piece(piece));
    });
  }
};
