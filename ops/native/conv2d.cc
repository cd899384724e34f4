// A convolution as matrix products. A thread gathers a few cells' patches, and passes all the filters over
// them while they are in its cache, so that patches and bare sums never reach memory.
#include <algorithm>
#include <cstring>

#include "kernels.h"
#include "threads.h"

namespace jaxir {
namespace {

constexpr int64_t kCachedFloats = 1 << 16, kFewestCells = 32, kMostCells = 96;

// What the window of an output cell covers. It lasts until this thread asks for another.
const float* patch(const Conv2d& op, int64_t line, int64_t column) {
  const int64_t top = line * op.stride - op.side / 2, left = column * op.stride - op.side / 2;
  if (op.side == 1) return op.x + (top * op.width + left) * op.channels;
  thread_local Scratch scratch;
  const int64_t span = op.side * op.channels;
  float* out = scratch.take<float>(op.side * span);
  const int64_t first = std::max<int64_t>(left, 0), end = std::min(left + op.side, op.width);
  if (end - first < op.side || top < 0 || top + op.side > op.height) std::fill_n(out, op.side * span, 0.f);
  for (int64_t y = std::max<int64_t>(top, 0); y < std::min(top + op.side, op.height); ++y) {
    std::copy_n(op.x + (y * op.width + first) * op.channels, (end - first) * op.channels,
                out + (y - top) * span + (first - left) * op.channels);
  }
  return out;
}

// The patches of consecutive output cells, laid out for the tile kernels.
Chunk gather(const Conv2d& op, bool int8, int64_t start, int64_t rows) {
  thread_local Scratch scratch;
  const int64_t width = ceil_div(op.width, op.stride), columns = op.side * op.side * op.channels;
  const auto row_at = [&](int64_t row) { return patch(op, (start + row) / width, (start + row) % width); };
  if (int8) {
    Int8Run* runs = scratch.take<Int8Run>(rows * columns / kRun);
    for (int64_t row = 0; row < rows; ++row) kernels().quantize(row_at(row), columns / kRun, runs + row, rows);
    return {runs, rows, columns};
  }
  const int64_t padded = ceil_div(columns, kStrip) * kStrip;
  float* strips = scratch.take<float>(rows * padded);
  for (int64_t row = 0; row < rows; ++row) {
    const float* x = row_at(row);
    float* out = strips + row * kStrip;
    int64_t left = columns;
    for (; left >= kStrip; left -= kStrip, x += kStrip, out += rows * kStrip) {
      std::memcpy(out, x, sizeof(float[kStrip]));
    }
    if (left) std::fill(std::copy_n(x, left, out), out + kStrip, 0.f);
  }
  return {strips, rows, padded};
}

inline void emit(const Conv2d& op, const float* __restrict sums, float* __restrict out, int64_t width) {
  const float least = op.relu ? 0 : -__builtin_inff();
  for (const int next : {kTile, kTile + kTile / 2}) {  // the rows lie too far apart to be foreseen
    __builtin_prefetch((const void*)(uintptr_t(out) + next * sizeof(float)), 0, 2);
  }
  if (op.residual) {
    for (int64_t i = 0; i < width; ++i) out[i] = std::max(sums[i] + out[i], least);
  } else {
    for (int64_t i = 0; i < width; ++i) out[i] = std::max(sums[i], least);
  }
}

}  // namespace

void run(const Conv2d& op) {
  const TileKernels& multiply = kernels().multiply[int(op.filters.format)];
  const bool int8 = op.int8 && multiply.int8;
  const int64_t live = std::min(op.room, ceil_div(op.height, op.stride) * ceil_div(op.width, op.stride));
  // An odd count keeps a patch's strips from falling into one set of the cache.
  const int64_t step =
      std::clamp(kCachedFloats / (op.side * op.side * op.channels), kFewestCells, kMostCells) | 1;

  parallel_for(ceil_div(live, step), true, [&](int64_t task) {
    const int64_t start = task * step, rows = std::min(step, live - start);
    const Chunk patches = gather(op, int8, start, rows);
    for (int64_t at = 0; at < op.outputs; at += kTile) {
      const int64_t width = std::min<int64_t>(kTile, op.outputs - at);
      alignas(64) float bias[kTile] = {}, sums[kChunk * kTile];
      std::copy_n(op.bias + at, width, bias);
      for (int64_t row = 0; row < rows; ++row) std::memcpy(sums + row * kTile, bias, sizeof bias);
      (int8 ? multiply.int8 : multiply.floats)(tile_of(op.filters, at / kTile), patches, sums);
      for (int64_t row = 0; row < rows; ++row) {
        emit(op, sums + row * kTile, op.out + (start + row) * op.outputs + at, width);
      }
    }
  });
  if (!op.residual) std::fill(op.out + live * op.outputs, op.out + op.room * op.outputs, 0.f);
}

}  // namespace jaxir
