// The product that a gradient needs. Each task decodes one band of a matrix's columns, a panel at a time, and
// passes a span of rows by it.
#include "kernels.h"
#include "schedule.h"
#include "threads.h"

namespace jaxir {
namespace {

constexpr int kDepth = 4 * kTile;  // a panel's rows: it stays in the first level of cache
constexpr int kLongestSpan = 96 * kGroupRows;

// Lays one group of a span's rows out as [panels, groups, depth, kGroupRows], with zeros for what is missing.
void lay_out(const Transposed& op, const int32_t* order, int64_t rows, int64_t group, float* x) {
  const int64_t groups = ceil_div(rows, kGroupRows), padded = ceil_div(op.outputs, kTile) * kTile;
  for (int64_t start = 0; start < padded; start += kDepth) {
    const int64_t depth = std::min<int64_t>(kDepth, padded - start);
    float* to = x + (start * groups + group * depth) * kGroupRows;
    for (int64_t i = 0, row = group * kGroupRows; i < kGroupRows; ++i, ++row) {
      const int64_t given = row < rows ? std::min(depth, op.outputs - start) : 0;
      const float* from = given ? op.y + order[row] * op.outputs + start : nullptr;
      for (int64_t k = 0; k < given; ++k) to[k * kGroupRows + i] = from[k];
      for (int64_t k = given; k < depth; ++k) to[k * kGroupRows + i] = 0;
    }
  }
}

void multiply_band(const Transposed& op, const Span& span, const int32_t* order, const float* x, int64_t column) {
  thread_local Scratch scratch;
  const int64_t groups = ceil_div(span.rows, kGroupRows), tiles = ceil_div(op.outputs, kTile);
  const int64_t width = std::min<int64_t>(kBand, op.columns - column);
  const auto decode = kernels().multiply[int(op.matrices.format)].decode;
  float* sums = scratch.take<float>(groups * kGroupRows * kBand);
  std::fill_n(sums, groups * kGroupRows * kBand, 0.f);
  alignas(64) float panel[kDepth * kBand] = {};
  for (int64_t first = 0; first < tiles; first += kDepth / kTile) {
    const int64_t count = std::min<int64_t>(kDepth / kTile, tiles - first);
    for (int64_t t = 0; t < count; ++t) {
      const Tile tile = tile_of(op.matrices, span.choice * tiles + first + t);
      for (int64_t at = 0; at < width; at += kStrip) {
        decode(tile, (column + at) / kStrip, panel + t * kTile * kBand + at);
      }
    }
    kernels().multiply_panel(panel, count * kTile, x + first * kTile * groups * kGroupRows, groups, sums);
  }
  for (int64_t row = 0; row < span.rows; ++row) {
    std::copy_n(sums + row * kBand, width, op.out + order[row] * op.columns + column);
  }
}

}  // namespace

void run(const Transposed& op) {
  thread_local Scratch scratch;
  Schedule schedule;
  schedule.make(op.choice, op.rows, op.matrices.choices, kLongestSpan,
                [&](int64_t row) { std::fill_n(op.out + row * op.columns, op.columns, 0.f); });
  for (const Span& span : schedule.spans) {
    const int32_t* order = &schedule.order[span.start];
    const int64_t groups = ceil_div(span.rows, kGroupRows);
    float* x = scratch.take<float>(groups * kGroupRows * ceil_div(op.outputs, kTile) * kTile);
    parallel_for(groups, span.rows * op.outputs > 16384,
                 [&](int64_t group) { lay_out(op, order, span.rows, group, x); });
    parallel_for(ceil_div(op.columns, kBand), op.outputs * op.columns > 16384,
                 [&](int64_t band) { multiply_band(op, span, order, x, band * kBand); });
  }
}

}  // namespace jaxir
