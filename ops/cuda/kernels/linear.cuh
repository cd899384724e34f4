// Rows times packed matrices, on the tensor cores. The matrix is mma's left operand, so a tile has only 8 rows.
#pragma once

#include "formats.cuh"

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

// The grid is (batches of rows, bands of outputs, choices + 1). A batch is `kTiles` tiles of 8 listed rows. Each warp
// takes `kStrips` strips of 16 outputs; `kAcross` warps lie side by side, and the others share the columns with them.
//
// With no tiles, each block prepares one row for itself, with that row's choice, which saves a launch.
template <int kColumns, int kTiles, int kStrips, int kAcross, class Matrices>
struct Product {
  static constexpr bool kAlone = kTiles == 0;
  static constexpr int kBatch = kAlone ? 8 : 8 * kTiles, kBand = 16 * kStrips * kAcross;
  static constexpr int kAlong = kWarps / kAcross, kPadded = Rows<kColumns>::kPadded, kSteps = kPadded / kStep;

  Rows<kColumns> rows;
  const int* choice;
  const u16* prepared;
  const int* lists;
  int count;
  Matrices stacks;

  struct Shared {
    alignas(16) u16 row[kAlone ? kPadded : 8];
    float squares[kWarps];
    float sums[kAlong][kAcross][kBatch][20];  // 16 are used, and the rest spread them over the banks
  };
  using Sums = float[kStrips][kBatch / 8][4];

  struct Batch {
    const int* listed;
    int size;
    int row(int index) const { return kAlone ? blockIdx.x : listed[min(index, size - 1)]; }
  };

  void run() const {
    const int chosen = kAlone ? choice[blockIdx.x] : blockIdx.z;
    const int* list = kAlone ? nullptr : lists + i64(chosen) * (count + 1);
    const int size = kAlone ? 1 : list[0], first = kAlone ? 0 : blockIdx.x * kBatch;
    if (first >= size) return;
    stacks.open(blockIdx.y, chosen, [&](const Part& part, const auto& matrix) {
#pragma unroll 1
      for (int start = first; start < size; start += gridDim.x * kBatch) {
        const Batch batch = {kAlone ? nullptr : list + 1 + start, min(size - start, kBatch)};
        Sums sums = {};
        if (within(chosen, stacks.choices)) multiply(part, matrix, batch, sums);
        write(part, batch, sums);
      }
    });
  }

  static int first_output(const Part& part, int strip, int across) {
    return (blockIdx.y - part.first_block) * kBand + (strip * kAcross + across) * 16;
  }

  template <class Matrix>
  void multiply(const Part& part, const Matrix& matrix, const Batch& batch, Sums& sums) const {
    // Steps that are fetched ahead, to keep enough of memory's latency covered.
    constexpr int kAhead = kStrips * Matrix::kWords <= 10 && kSteps > 2 * kAlong ? 2 : 1;
    constexpr int kStride = kAlone ? kRun : kPreparedStride;
    const int g = lane() / 4, t = lane() % 4, along = warp() / kAcross;
    using Runs = typename Matrix::Run[2 * kStrips];
    const auto fetch = [&](Runs& runs, int step) {
      if (step >= kSteps) return;
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        const int output = first_output(part, i / 2, warp() % kAcross) + i % 2 * 8 + g;
        runs[i] = matrix.fetch(min(output, part.outputs - 1), 4 * step + t);
      }
    };
    Runs ahead[kAhead] = {};
#pragma unroll
    for (int i = 0; i < kAhead; ++i) fetch(ahead[i], along + i * kAlong);

    const u16* x = kAlone ? shared<Shared>().row : prepared;
    u32 starts[kBatch / 8] = {};
    if constexpr (kAlone) {
      rows.write(blockIdx.x, shared<Shared>().row, kStride, shared<Shared>().squares);
      __syncthreads();
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) starts[tile] = prepared_start(batch.row(8 * tile + g), kPadded) / 8;

#pragma unroll 1
    for (int round = along; round < kSteps; round += kAhead * kAlong) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int step = round + i * kAlong;
        if (step >= kSteps) break;
        Runs runs;
#pragma unroll
        for (int j = 0; j < 2 * kStrips; ++j) runs[j] = ahead[i][j];
        fetch(ahead[i], step + kAhead * kAlong);
#pragma unroll
        for (int piece = 0; piece < 4; ++piece) absorb(runs, piece, x + (4 * step + piece) * kStride + 8 * t, starts, sums);
      }
    }
  }

  // `starts` are in pieces.
  template <class Run>
  static void absorb(const Run (&runs)[2 * kStrips], int piece, const u16* x, const u32* starts, Sums& sums) {
    Vector<u32, 4> weights[2 * kStrips];
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) weights[i] = runs[i].piece(piece);
#pragma unroll
    for (int tile = 0; tile < kBatch / 8; ++tile) {
      const auto b = load<u32, 4>(x + 8 * i64(starts[tile]));
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          const auto &upper = weights[2 * strip], &lower = weights[2 * strip + 1];
          mma(sums[strip][tile], {upper[i], lower[i], upper[i + 1], lower[i + 1]}, {b[i], b[i + 1]});
        }
      }
    }
  }

  // Adds up the warps that shared the columns, in their order.
  static void write(const Part& part, const Batch& batch, const Sums& sums) {
    auto& shares = shared<Shared>().sums;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
      for (int i = 0; i < kBatch / 2; ++i) {
        const int row = i / 4 * 8 + lane() % 4 * 2 + i % 2, output = lane() / 4 + i / 2 % 2 * 8;
        shares[warp() / kAcross][warp() % kAcross][row][output] = sums[strip][i / 4][i % 4];
      }
      __syncthreads();
      for (int i = threadIdx.x; i < batch.size * kAcross * 16; i += kThreads) {
        const int row = i / 16 / kAcross, across = i / 16 % kAcross, output = first_output(part, strip, across) + i % 16;
        if (output >= part.outputs) continue;
        float sum = 0;
#pragma unroll
        for (int along = 0; along < kAlong; ++along) sum += shares[along][across][row][i % 16];
        const i64 at = i64(batch.row(row)) * part.outputs + output;
        part.out[at] = part.residual ? part.residual[at] + sum : sum;
      }
      __syncthreads();
    }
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
