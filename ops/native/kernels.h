// The inner loops that each instruction set provides. They are written once, in the *_kernel.h
// headers, over the few vector primitives that avx2.cc and its siblings define.
#pragma once

#include "ops.h"

namespace jaxir {

constexpr int kChunk = 128;   // the most rows that one pass over a tile multiplies
constexpr int kStreams = 4;   // the most tiles that a single row takes at once
constexpr int kStrip = 8;     // columns in a block of a float format
constexpr int kQueries = 48;  // the most queries that one pass over a sequence's pages serves
constexpr int kBand = 32, kGroupRows = 6;  // the columns and rows that a gradient's products sum at a time

// A run of activations in int8, with the sums of its codes: of each half, then of the whole.
struct alignas(64) Int8Run {
  int8_t codes[kRun];
  float scale, sums[3];
  int32_t minus_sums[3];  // ready to cancel the zero point of unsigned codes
};

// Up to kChunk rows of activations, with the rows innermost: [runs, rows] or [strips, rows, kStrip].
struct Chunk {
  const void* data;
  int64_t rows, columns;
};

// Query heads that share one sequence and one key/value head.
struct QueryGroup {
  int64_t kv_head, count;
  const int32_t* table;
  struct Query {
    const float* q;
    float* out;
    int32_t cell, first, prefix;
    const float* sink_logit;  // or null
    const int32_t* chunks;    // or null
  } queries[kQueries];
};

// One head of one sequence, and where its matrix is read and written.
struct DeltaHead {
  int64_t sequence, index;
  const float* before;
  float* after;
};

// out[outputs] += (a[rank, columns] x) b[rank, outputs]
struct LowRankRow {
  const float* x;
  const void *a, *b;
  int64_t rank, columns, outputs;
  float* out;
};

// out[rows][columns] += x[row * row_step + k * depth_step] * y[k][column], in whole groups and bands.
struct Product {
  const float* x;
  int64_t row_step, depth_step;
  const float* y;
  int64_t y_stride;
  float* out;
  int64_t out_stride, rows, depth, columns;
};

// One query's scores, and the gradient by its weights. They become the weights, and the gradient by the scores.
struct SoftmaxRow {
  float *scores, *slopes;
  int64_t start, end;          // the keys that both are indexed by: whole bands
  int32_t own, first, prefix;  // those of them that it sees
  float softcap;
  const float* sink_logit;  // or null
};

struct Tile {
  const uint8_t* bytes;
  const Codebook* codebook;  // if its format has one
};

static inline Tile tile_of(const Matrices& m, int64_t number) { return {m.tiles + number * m.tile_bytes, m.codebook}; }

using TileKernel = void(Tile tile, const Chunk& x, float* sums);  // sums: [rows, kTile]

// Tiles of a format without a code book, `step` bytes apart.
struct Streams {
  const uint8_t* first;
  int64_t count, step;
};

using StreamKernel = void(Streams tiles, const Chunk& row, float* sums);  // sums: [count, kTile]

struct TileKernels {
  TileKernel *int8, *floats;  // by the type of the activations; the float formats have no int8
  void (*decode)(Tile tile, int64_t strip, float* panel);
  StreamKernel* streams;  // or null
};

struct Kernels {
  const char* name;
  void (*gate)(const float* x, const float* up, int64_t size, float* out);
  void (*quantize)(const float* x, int64_t runs, Int8Run* out, int64_t stride);
  TileKernels multiply[int(Format::Count)];
  void (*multiply_panel)(const float* panel, int64_t depth, const float* x, int64_t groups, float* sums);
  void (*add_low_rank[2])(const LowRankRow&);  // of f32 and of bf16
  // scratch: count * (keys.width + padded value_dim) floats
  void (*attend[int(CacheFormat::Count)])(const Attention&, const QueryGroup&, float* scratch);
  void (*multiply_floats)(const Product&);
  void (*softmax_gradient)(const SoftmaxRow&);
  void (*delta_rule)(const DeltaRule&, const DeltaHead&);
  void (*norm)(const Norm&, int64_t row);
};

extern const Kernels portable, avx2, avx512bw, avx512, neon, neon_dot, neon_i8mm;

const Kernels& kernels();
extern const bool is_intel;

static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace jaxir
