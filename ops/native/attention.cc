// Attention over the paged cache: stores the new rows, then shares out groups of queries.
#include <algorithm>
#include <cmath>
#include <vector>

#include "half.h"
#include "kernels.h"
#include "threads.h"

namespace jaxir {
namespace {

// Where one cell's vector lies in a plane. Keys are stored across the cells, values along them.
struct Cell {
  int64_t head_page, offset;
  bool across;

  int64_t index(int64_t i, int64_t length) const {
    return head_page * kPage * length + (across ? i * kPage + offset : offset * length + i);
  }
};

template <class T, class Convert>
void store_floats(const float* x, int64_t size, const Plane& plane, Cell cell, Convert convert) {
  T* codes = reinterpret_cast<T*>(plane.codes) + cell.index(0, plane.width);
  const int64_t stride = cell.across ? kPage : 1;
  for (int64_t start = 0; start < size; start += kRun) {
    const int64_t count = std::min<int64_t>(kRun, size - start);
    T run[kRun];
    for (int64_t i = 0; i < count; ++i) run[i] = convert(x[start + i]);
    for (int64_t i = 0; i < count; ++i) codes[(start + i) * stride] = run[i];
  }
}

// Each run's value of largest magnitude becomes the code 0, which stands for -2^(Bits - 1).
template <int Bits>
void store_quantized(const float* x, int64_t size, const Plane& plane, Cell cell) {
  constexpr int kZero = 1 << (Bits - 1), kBytes = kRun * Bits / 8;
  const int64_t runs = plane.width / kRun;
  for (int64_t run = 0; run < runs; ++run) {
    float values[kRun] = {};
    std::copy_n(x + run * kRun, std::min<int64_t>(kRun, size - run * kRun), values);
    const float peak = *std::max_element(values, values + kRun, [](float a, float b) {
      return std::abs(a) < std::abs(b) || std::isnan(b);
    });
    const float scale = from_half(plane.scales[cell.index(run, runs)] = to_half(peak / -kZero));
    uint8_t bytes[kBytes] = {};
    for (int i = 0; i < kRun; ++i) {
      const float level = scale == 0 ? 0 : std::rint(values[i] / scale);
      bytes[i % kBytes] |= int(std::fmin(std::fmax(level + kZero, 0), 2 * kZero - 1)) << i / kBytes * Bits;
    }
    for (int i = 0; i < kBytes; ++i) plane.codes[cell.index(run * kBytes + i, runs * kBytes)] = bytes[i];
  }
}

// What a format cannot hold is stored as NaN. An infinite key could score as one that is merely ignored.
void store(CacheFormat format, const float* x, int64_t size, const Plane& plane, Cell cell) {
  switch (format) {
    case CacheFormat::F32:
      return store_floats<float>(x, size, plane, cell, [](float v) { return std::isinf(v) ? NAN : v; });
    case CacheFormat::F16:
      return store_floats<uint16_t>(x, size, plane, cell, [](float v) { return to_half(v); });
    case CacheFormat::BF16:
      return store_floats<uint16_t>(x, size, plane, cell, [](float v) { return to_bfloat(v); });
    case CacheFormat::Q8:
      return store_quantized<8>(x, size, plane, cell);
    default:
      return store_quantized<4>(x, size, plane, cell);
  }
}

bool is_live(const Attention& op, int64_t row) {
  return op.sequence[row] >= 0 && op.sequence[row] < op.sequences && op.cell[row] >= 0 &&
         op.cell[row] < op.table_width * kPage;
}

bool attends(const Attention& op, int64_t row) { return is_live(op, row) && op.first[row] <= op.cell[row]; }

void store_row(const Attention& op, int64_t row, int64_t head) {
  if (!is_live(op, row)) return;
  for (const int32_t cell : {op.cell[row], op.copy[row]}) {
    if (cell < 0 || cell >= op.table_width * kPage) continue;
    const int64_t page = op.table[op.sequence[row] * op.table_width + cell / kPage];
    if (page < 0 || page >= op.pages) continue;
    const int64_t head_page = page * op.kv_heads + head, source = row * op.kv_heads + head;
    store(op.format, op.k + source * op.key_dim, op.key_dim, op.keys, {head_page, cell % kPage, true});
    if (!op.values.width) continue;
    store(op.format, op.v + source * op.value_dim, op.value_dim, op.values, {head_page, cell % kPage, false});
  }
}

// Consecutive (row, query head of one key/value head) pairs of a sequence.
struct Span {
  int64_t start, count;
};

bool gave_nan(const Attention& op, const QueryGroup::Query& query) {
  int found = 0;
  for (int64_t i = 0; i < op.value_dim; ++i) found |= std::isnan(query.out[i]);
  return found;
}

}  // namespace

void run(const Attention& op) {
  // Head by head, as below, so that the core that writes a page is the one that reads it.
  const int64_t stores = op.k ? op.kv_heads * op.rows : 0;
  parallel_for(stores, stores >= 16, [&](int64_t task) { store_row(op, task % op.rows, task / op.rows); });

  thread_local std::vector<Span> own_spans;
  std::vector<Span>& spans = own_spans;
  spans.clear();
  const int64_t sharing = op.heads / op.kv_heads;
  for (int64_t row = 0; row < op.rows; ++row) {
    if (!attends(op, row)) {
      std::fill_n(op.out + row * op.heads * op.value_dim, op.heads * op.value_dim, 0.f);
      continue;
    }
    const bool follows = row > 0 && attends(op, row - 1) && op.sequence[row - 1] == op.sequence[row];
    for (int64_t i = 0; i < sharing; ++i) {
      if ((i == 0 && !follows) || spans.back().count == kQueries) spans.push_back({row * sharing + i, 0});
      ++spans.back().count;
    }
  }

  const auto attend = kernels().attend[int(op.format)];
  parallel_for(op.kv_heads * spans.size(), true, [&](int64_t task) {
    const Span span = spans[task % spans.size()];
    QueryGroup group;
    group.kv_head = task / spans.size();
    group.count = span.count;
    group.table = op.table + op.sequence[span.start / sharing] * op.table_width;
    for (int64_t i = 0; i < span.count; ++i) {
      const int64_t row = (span.start + i) / sharing;
      const int64_t head = group.kv_head * sharing + (span.start + i) % sharing;
      group.queries[i] = {op.q + (row * op.heads + head) * op.key_dim,
                          op.out + (row * op.heads + head) * op.value_dim,
                          op.cell[row],
                          std::max(op.first[row], 0),
                          std::clamp(op.prefix[row], 0, op.cell[row]),
                          op.sink_logits ? op.sink_logits + head : nullptr,
                          op.chunks ? op.chunks + row * op.chunk_count : nullptr};
    }
    thread_local Scratch scratch;
    float* room = scratch.take<float>(span.count * (op.keys.width + op.value_dim + kRun));
    attend(op, group, room);
    // Queries weigh by zero the values that only others in their group see, and zero times NaN is not zero.
    group.count = 1;
    for (int64_t i = 0; i < span.count; ++i) {
      group.queries[0] = group.queries[i];
      if (gave_nan(op, group.queries[0])) attend(op, group, room);
    }
  });
}

}  // namespace jaxir
