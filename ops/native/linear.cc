// Matrix products: sorts the rows into chunks, lays each chunk out once, and shares out the tiles.
#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels.h"
#include "threads.h"

namespace jaxir {
namespace {

// Consecutive entries of `order` that multiply the same matrix.
struct Span {
  int64_t start, rows, choice;
};

struct Schedule {
  std::vector<int32_t> order;  // the live rows, by their choice
  std::vector<Span> spans;
};

void make_schedule(const Linear& op, Schedule& schedule) {
  auto& [order, spans] = schedule;
  order.clear();
  spans.clear();
  for (int64_t row = 0; row < op.rows; ++row) {
    if (op.choice[row] >= 0 && op.choice[row] < op.choices) {
      order.push_back(row);
      continue;
    }
    for (int64_t p = 0; p < op.projection_count; ++p) {
      const Projection& projection = op.projections[p];
      std::fill_n(projection.out + row * projection.outputs, projection.outputs, 0.f);
    }
  }
  if (op.choices > 1) {
    std::sort(order.begin(), order.end(), [&](int a, int b) { return op.choice[a] < op.choice[b]; });
  }
  for (int64_t i = 0; i < int64_t(order.size()); ++i) {
    const int64_t choice = op.choice[order[i]];
    if (spans.empty() || spans.back().choice != choice || spans.back().rows == kChunk) {
      spans.push_back({i, 0, choice});
    }
    ++spans.back().rows;
  }
}

void copy_strips(const float* x, int64_t columns, float* out, int64_t stride) {
  for (; columns >= kStrip; columns -= kStrip, x += kStrip, out += stride) {
    std::memcpy(out, x, sizeof(float[kStrip]));
  }
  if (columns) std::fill(std::copy_n(x, columns, out), out + kStrip, 0.f);
}

}  // namespace

void run(const Linear& op) {
  thread_local Schedule own_schedule;
  thread_local Scratch int8_scratch, float_scratch;
  make_schedule(op, own_schedule);
  const std::vector<int32_t>& order = own_schedule.order;
  const std::vector<Span>& spans = own_schedule.spans;
  const Kernels& isa = kernels();
  const auto takes_int8 = [&](const Projection& p) { return op.int8 && isa.multiply[int(p.format)].int8; };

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
    const float* x = op.x + order[i] * op.columns;
    const int64_t row = i - span.start;
    if (int8) isa.quantize(x, runs, int8 + span.start * runs + row, span.rows);
    if (floats) copy_strips(x, op.columns, floats + span.start * padded + row * kStrip, span.rows * kStrip);
  });

  parallel_for(spans.size() * tiles, live * op.columns * tiles > 2048, [&](int64_t task) {
    const Span& span = spans[task / tiles];
    const Projection* p = op.projections;
    int64_t tile = task % tiles;
    for (; tile * kTile >= p->outputs; ++p) tile -= ceil_div(p->outputs, kTile);
    const uint8_t* weights = p->tiles + (span.choice * ceil_div(p->outputs, kTile) + tile) * p->tile_bytes;

    const auto out = [&](int64_t row) { return p->out + order[span.start + row] * p->outputs + tile * kTile; };
    const int64_t width = std::min<int64_t>(kTile, p->outputs - tile * kTile);
    for (int64_t row = 0; row < span.rows; ++row) {  // the results lie far apart, and so are not cached
      __builtin_prefetch(out(row), 1, 2);
      __builtin_prefetch(out(row) + width - 1, 1, 2);
    }

    alignas(64) float sums[kChunk * kTile];
    std::fill_n(sums, span.rows * kTile, 0.f);
    if (takes_int8(*p)) {
      isa.multiply[int(p->format)].int8(weights, {int8 + span.start * runs, span.rows, op.columns}, sums);
    } else {
      isa.multiply[int(p->format)].floats(weights, {floats + span.start * padded, span.rows, padded}, sums);
    }
    for (int64_t row = 0; row < span.rows; ++row) {
      if (width == kTile) {
        std::memcpy(out(row), sums + row * kTile, sizeof(float[kTile]));
      } else {
        std::copy_n(sums + row * kTile, width, out(row));
      }
    }
  });
}

}  // namespace jaxir
