// Matrix products: sorts the rows into chunks, lays each chunk out once, and shares out the tiles.
#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels.h"
#include "schedule.h"
#include "threads.h"

namespace jaxir {
namespace {

constexpr int kFewestTasks = 3;  // for each thread, before a task takes more than one tile

void write_padding(const Linear& op, int64_t row) {
  for (const Projection* p = op.projections; p < op.projections + op.projection_count; ++p) {
    if (p->residual) {
      std::copy_n(p->residual + row * p->outputs, p->outputs, p->out + row * p->outputs);
    } else {
      std::fill_n(p->out + row * p->outputs, p->outputs, 0.f);
    }
  }
}

// The row that the matrices multiply. It lasts until this thread asks for another.
const float* input_row(const Linear& op, int64_t row) {
  const float* x = op.x + row * op.columns;
  if (!op.gain && !op.up) return x;
  thread_local Scratch scratch;
  float* out = scratch.take<float>(op.columns);
  if (op.gain) {
    kernels().norm({x, op.gain, nullptr, *op.eps, 1, op.columns, out}, 0);
  } else {
    kernels().gate(x, op.up + row * op.columns, op.columns, out);
  }
  return out;
}

// A chunk's rows of results lie far apart, so the processor does not foresee what the next tile touches.
__attribute__((always_inline)) inline void prefetch_next_tile(const float* row) {
  for (const int column : {kTile, kTile + kTile / 2}) {
    __builtin_prefetch((const void*)(uintptr_t(row) + column * sizeof(float)), 0, 2);
  }
}

// Write a row of a tile's sums to the result, at `at`.
inline void emit(const Projection& p, const float* __restrict sums, int64_t at, int64_t width) {
  float* __restrict out = p.out + at;
  prefetch_next_tile(out);
  if (const float* __restrict residual = p.residual) {
    prefetch_next_tile(residual + at);
    for (int64_t i = 0; i < width; ++i) out[i] = residual[at + i] + sums[i];
  } else if (width == kTile) {
    std::memcpy(out, sums, sizeof(float[kTile]));  // of a known size, which needs no call
  } else {
    std::copy_n(sums, width, out);
  }
}

void copy_strips(const float* x, int64_t columns, float* out, int64_t stride) {
  for (; columns >= kStrip; columns -= kStrip, x += kStrip, out += stride) {
    std::memcpy(out, x, sizeof(float[kStrip]));
  }
  if (columns) std::fill(std::copy_n(x, columns, out), out + kStrip, 0.f);
}

void add_low_rank(const Linear& op, int64_t row) {
  const float* x = nullptr;
  for (const Projection* p = op.projections; p < op.projections + op.projection_count; ++p) {
    const Factors& f = p->factors;
    if (!f.rank || op.adapter[row] < 0 || op.adapter[row] >= f.adapters) continue;
    const int64_t bytes = (op.adapter[row] * f.stride + op.choice[row]) * f.rank * (f.bf16 ? 2 : 4);
    if (!x) x = input_row(op, row);
    kernels().add_low_rank[f.bf16](
        {x, f.a + bytes * op.columns, f.b + bytes * p->outputs, f.rank, op.columns, p->outputs, p->out + row * p->outputs});
  }
}

}  // namespace

void run(const Linear& op) {
  thread_local Schedule own_schedule;
  thread_local Scratch int8_scratch, float_scratch;
  own_schedule.make(op.choice, op.rows, op.choices, kChunk, [&](int64_t row) { write_padding(op, row); });
  const std::vector<int32_t>& order = own_schedule.order;
  const std::vector<Span>& spans = own_schedule.spans;
  const Kernels& isa = kernels();
  const auto takes_int8 = [&](const Projection& p) { return op.int8 && isa.multiply[int(p.matrices.format)].int8; };

  const int64_t live = order.size(), runs = op.columns / kRun;
  const int64_t padded = ceil_div(op.columns, kStrip) * kStrip;
  Int8Run* int8 = nullptr;
  float* floats = nullptr;
  int64_t tiles = 0;
  for (int64_t p = 0; p < op.projection_count; ++p) {
    tiles += ceil_div(op.projections[p].outputs, kTile);
    if (takes_int8(op.projections[p])) {
      int8 = int8_scratch.take<Int8Run>(live * runs);
    } else {
      floats = float_scratch.take<float>(live * padded);
    }
  }

  parallel_for(live, live * op.columns > 16384, [&](int64_t i) {
    const Span& span = *std::partition_point(spans.begin(), spans.end(),
                                             [&](const Span& s) { return s.start + s.rows <= i; });
    const float* x = input_row(op, order[i]);
    const int64_t row = i - span.start;
    if (int8) isa.quantize(x, runs, int8 + span.start * runs + row, span.rows);
    if (floats) copy_strips(x, op.columns, floats + span.start * padded + row * kStrip, span.rows * kStrip);
  });

  // A task takes `count` tiles that lie `step` apart, so that a thread's tasks make up a few long streams.
  const int64_t spare = spans.size() * tiles / (kFewestTasks * thread_count());
  const int64_t most = live == int64_t(spans.size()) ? std::clamp<int64_t>(spare, 1, kStreams) : 1;
  const auto streams = [&](const Projection& p) {
    return most > 1 && op.int8 ? isa.multiply[int(p.matrices.format)].streams : nullptr;
  };
  const auto tasks_of = [&](const Projection& p) { return ceil_div(ceil_div(p.outputs, kTile), streams(p) ? most : 1); };
  int64_t tasks = 0;
  for (int64_t p = 0; p < op.projection_count; ++p) tasks += tasks_of(op.projections[p]);

  parallel_for(spans.size() * tasks, live * op.columns * tiles > 2048, [&](int64_t task) {
    const Span& span = spans[task / tasks];
    const Projection* p = op.projections;
    int64_t first = task % tasks, step;
    for (; first >= (step = tasks_of(*p)); ++p) first -= step;
    const int64_t own_tiles = ceil_div(p->outputs, kTile), count = ceil_div(own_tiles - first, step);
    const Tile weights = tile_of(p->matrices, span.choice * own_tiles + first);
    const TileKernels& multiply = isa.multiply[int(p->matrices.format)];

    alignas(64) float sums[kChunk * kTile];
    std::fill_n(sums, count * span.rows * kTile, 0.f);
    if (const auto kernel = streams(*p)) {
      kernel({weights.bytes, count, step * p->matrices.tile_bytes}, {int8 + span.start * runs, 1, op.columns}, sums);
    } else if (takes_int8(*p)) {
      multiply.int8(weights, {int8 + span.start * runs, span.rows, op.columns}, sums);
    } else {
      multiply.floats(weights, {floats + span.start * padded, span.rows, padded}, sums);
    }
    if (p->scales) {
      const float scale = p->scales[span.choice];
      for (int64_t i = 0; i < count * span.rows * kTile; ++i) sums[i] *= scale;
    }
    const float* sum = sums;
    for (int64_t column = first * kTile; column < p->outputs; column += step * kTile) {
      const int64_t width = std::min<int64_t>(kTile, p->outputs - column);
      for (int64_t row = 0; row < span.rows; ++row, sum += kTile) {
        emit(*p, sum, order[span.start + row] * p->outputs + column, width);
      }
    }
  });

  if (op.adapter) parallel_for(live, live * op.columns > 1024, [&](int64_t i) { add_low_rank(op, order[i]); });
}

}  // namespace jaxir
