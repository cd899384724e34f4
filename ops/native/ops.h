// The native ops on plain pointers. handlers.h hands them XLA's buffers; each has a definition in JAX, in
// the Python module of the same name, which says what the arguments mean.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "../grammar/automaton.h"

namespace jaxir {

constexpr int kTile = 32;  // output rows of a matrix that are interleaved in memory
constexpr int kPage = 32;  // cells of a cache page
constexpr int kRun = 32;   // consecutive values that share an activation or cache scale

// In the order of FORMATS in formats.py.
enum class Format : int32_t {
  F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4,
  NVFP4, TQ1_0, TQ2_0, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, Count
};
// In the order of CACHE_FORMATS in cache.py.
enum class CacheFormat : int32_t { F32, F16, BF16, Q8, Q4, Count };

// codebooks.py describes the levels and the entries.
struct Codebook {
  uint16_t folded[512];  // if it has no more entries: each with its upper 16 bits in the gaps of the lower
  uint8_t levels[16];
  uint32_t entries[4096];  // or fewer
};

// The matrices of one member of a stack.
struct Matrices {
  Format format;
  const uint8_t* tiles;  // [choices, tiles, tile_bytes]
  int64_t choices, tile_bytes;
  const Codebook* codebook;  // if the format has one
};

// One member's low-rank terms.
struct Factors {
  const uint8_t *a, *b;  // [adapters, stride, rank, columns or outputs], of which the first are the choices
  int64_t adapters, stride, rank;  // a rank of 0 stands for none
  bool bf16;
};

struct Projection {
  Matrices matrices;
  const float* scales;  // [choices], or null: what each matrix is multiplied by
  int64_t outputs;
  float* out;             // [rows, outputs]
  const float* residual;  // likewise: added to the product, unless null
  Factors factors;
};

struct Linear {
  const float* x;         // [rows, columns]
  const int32_t* choice;  // [rows]: the matrix for each row; one outside [0, choices) gives zeros
  int64_t rows, columns, choices;
  bool int8;  // quantise x for the quantised formats
  const Projection* projections;
  int64_t projection_count;
  const float *gain, *eps;  // unless null, the rows are the RMS norm of x
  const float* up;          // unless null, they are silu(x) * up
  const int32_t* adapter;   // [rows], or null: whose factors each row takes; one out of range takes none
};

struct Transposed {
  const float* y;         // [rows, outputs]
  const int32_t* choice;  // as in Linear
  int64_t rows, outputs, columns;
  Matrices matrices;
  float* out;  // [rows, columns]
};

struct Conv2d {
  const float* x;  // [height, width, channels]
  int64_t height, width, channels, side, stride;
  Matrices filters;
  const float* bias;
  bool relu, int8;
  bool residual;  // whether `out` holds one
  int64_t room, outputs;
  float* out;  // [room, outputs]
};

struct Norm {
  const float* x;  // [rows, width]
  const float* gain;
  const float* bias;  // null for RMS norm, which does not centre either
  float eps;
  int64_t rows, width;
  float* out;
};

struct Rope {
  const float* x[2];  // queries and keys: [rows, heads, head_dim]
  float* out[2];
  int64_t heads[2];
  const int32_t* positions;  // [rows]
  const float* frequencies;  // [rows or 1, pairs]
  bool frequencies_per_row, interleaved;
  float magnitude;
  int64_t rows, head_dim, pairs;
};

// One layer's keys or values. `width` is the head size rounded up to whole runs.
struct Plane {
  uint8_t* codes;    // keys [pages, heads, width, kPage]; values [pages, heads, kPage, width]
  uint16_t* scales;  // likewise, with a run in place of a value
  int64_t width;
};

struct Attention {
  const float *q, *k, *v;  // [rows, heads or kv_heads, key_dim or value_dim]; a null k stores nothing
  const int32_t *sequence, *cell, *first, *prefix, *copy;  // [rows]
  const int32_t* table;                                    // [sequences, table_width]
  CacheFormat format;
  Plane keys, values;  // with values.width == 0, a value is the start of its key
  int64_t rows, heads, kv_heads, key_dim, value_dim, sequences, table_width, pages;
  float scale, softcap;
  const float* sink_logits;  // [heads], or null
  const int32_t* chunks;     // [rows, chunk_count], or null: those that a row sees beside its own
  int64_t chunk_count, chunk_size;
  float* out;  // [rows, heads, value_dim]
};

// Whole sequences, in which a row's cell is its position.
struct AttentionGradient {
  const float *q, *k, *v, *slopes;       // [sequences, span, heads or kv_heads, key_dim or value_dim]
  const int32_t *own, *first, *prefix;   // [sequences, span]
  int64_t sequences, span, heads, kv_heads, key_dim, value_dim;
  float scale, softcap;
  const float* sink_logits;  // [heads], or null
  float *by_q, *by_k, *by_v;  // [sequences, span, heads, key_dim or value_dim]: each query head's share
};

struct Fold {
  const float* before;      // [batch, layers, ...]
  float* after;             // the same memory, or null to leave the state as it was
  const int32_t* sequence;  // [rows]: one outside [0, batch) gives zeros
  int64_t layer, rows, batch, layers;
  float* out;  // [rows, ...]
};

// The state is [past, channels].
struct Convolution : Fold {
  const float *x, *weight;  // [rows, channels] and [channels, past + 1]
  int64_t past, channels;
};

// [rows, heads, width]. With fewer heads than the state, each serves a run of neighbours.
struct Term {
  const float* data;
  int64_t heads, width;
};

// The state is [heads, key_dim, value_dim].
struct DeltaRule : Fold {
  Term value, decay, probe, erase, key, query;  // `decay` may have the width 1; `probe` and `erase` no data
  int64_t heads, key_dim, value_dim;
};

struct Mask {
  Tables tables;
  const Cursor* states;
  int64_t rows;
  uint8_t* allowed;  // [rows, vocab]
};

struct Advance {
  Tables tables;
  const Cursor* states;
  const int32_t* tokens;
  int64_t rows;
  Cursor* out;
};

void run(const Linear&);
void run(const Transposed&);
void run(const Conv2d&);
void run(const Norm&);
void run(const Rope&);
void run(const Attention&);
void run(const AttentionGradient&);
void run(const Convolution&);
void run(const DeltaRule&);
void run(const Mask&);
void run(const Advance&);

// The names of the instruction sets that this processor has, best first; null past the last.
const char* instruction_set(int index);
// Use that instruction set and this many threads, the caller's included, from now on.
void configure(int index, int threads);

}  // namespace jaxir
