// A group of queries against their sequence's pages, in cell order, with a running softmax.
#pragma once

#include "arithmetic.h"

namespace jaxir {
namespace {

static_assert(kPage == kTile && kRun == kTile, "multiply_strip fills a page of scores or a run of outputs");

// One head's part of one page of keys or values.
template <CacheFormat Kind>
struct PageReader {
  static constexpr int kBits = Kind == CacheFormat::F32  ? 32
                               : Kind == CacheFormat::Q8 ? 8
                               : Kind == CacheFormat::Q4 ? 4
                                                         : 16;
  const uint8_t* codes;
  const uint16_t* scales;
  int64_t width;

  PageReader(const Plane& plane, int64_t head_page)
      : codes(plane.codes + head_page * kPage * plane.width * kBits / 8),
        scales(kBits > 8 ? nullptr : plane.scales + head_page * kPage * plane.width / kRun),
        width(plane.width) {}

  // Dimension i of the keys of consecutive cells.
  INLINE Floats key(int64_t i, int cell) const {
    const Floats code = decode(unit(i) * kPage + cell, i);
    if constexpr (kBits > 8) return code;
    return code * load_halves(scales + i / kRun * kPage + cell);
  }

  // Consecutive dimensions of one cell's value.
  INLINE Floats value(int cell, int64_t i) const {
    const Floats code = decode(cell * unit(width) + unit(i), i);
    if constexpr (kBits > 8) return code;
    uint16_t scale[kLanes];
    UNROLL for (uint16_t& lane : scale) lane = scales[(cell * width + i) / kRun];
    return code * load_halves(scale);
  }

  // Ask for the bytes of kStrip of the page's `width` dimensions.
  INLINE void prefetch(int64_t strip) const {
    constexpr int kBytes = kStrip * kPage * kBits / 8;
    UNROLL for (int at = 0; at < kBytes; at += 64) __builtin_prefetch(codes + strip * kBytes + at, 0, 2);
  }

 private:
  // The element of `codes` that holds dimension i. A byte of Q4 holds i and i + 16 of a run.
  static INLINE uint64_t unit(uint64_t i) { return kBits == 4 ? i / kRun * 16 + i % 16 : i; }

  INLINE Floats decode(int64_t at, int64_t i) const {
    if (Kind == CacheFormat::F32) return load<Floats>(codes + 4 * at);
    if (Kind == CacheFormat::F16) return load_halves(codes + 2 * at);
    if (Kind == CacheFormat::BF16) return load_bfloats(codes + 2 * at);
    const Ints bytes = load_signed_bytes(codes + at);
    return to_floats(Kind == CacheFormat::Q8 ? (bytes & 255) - 128 : (bytes >> (i & 16 ? 4 : 0) & 15) - 8);
  }
};

// The bits of the cells below `end` in the page that begins at `start`.
INLINE uint32_t cells_below(int64_t end, int64_t start) {
  return end <= start ? 0 : end - start >= kPage ? ~0u : (1u << (end - start)) - 1;
}

// The bits of the cells that a query sees in the page that begins at `start`.
INLINE uint32_t visible_cells(const Attention& op, const QueryGroup::Query& query, int64_t start) {
  const auto between = [&](int64_t first, int64_t end) { return cells_below(end, start) & ~cells_below(first, start); };
  const uint32_t visible = between(0, query.prefix) | between(query.first, query.cell + 1);
  if (!query.chunks) return visible;
  uint32_t chosen = 0;
  for (int64_t c = start / op.chunk_size; c * op.chunk_size < start + kPage; ++c) {
    if (c == query.cell / op.chunk_size || (c < op.chunk_count && query.chunks[c])) {
      chosen |= between(c * op.chunk_size, (c + 1) * op.chunk_size);
    }
  }
  return visible & chosen;
}

struct Softmax {
  Floats sums;
  float peak;

  // Turn a page of scores into weights, rescaling what was summed so far if the peak rises.
  INLINE void absorb(float* scores, uint32_t visible, float softcap, float* out, int64_t width) {
    constexpr int kVectors = kPage / kLanes;
    Words lane_bits;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) lane_bits[lane] = 1u << lane;
    Floats s[kVectors], peaks = splat(peak);
    UNROLL for (int v = 0; v < kVectors; ++v) {
      s[v] = load<Floats>(scores + v * kLanes);
      if (softcap > 0) s[v] = softcap * tanh(s[v] / softcap);
      if (~visible) s[v] = (lane_bits & visible >> v * kLanes) != 0 ? s[v] : splat(-kInfinity);
      peaks = maximum(s[v], peaks);
    }
    if (const float top = largest(peaks); top > peak) {
      const Floats shrink = exp_negative(splat(peak - top));
      for (int64_t i = 0; i < width; i += kLanes) store(out + i, load<Floats>(out + i) * shrink);
      sums *= shrink;
      peak = top;
    }
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats weights = exp_negative(s[v] - peak);
      store(scores + v * kLanes, weights);
      sums += weights;
    }
  }
};

// out[query] += weights[query] times the page's values. A cell that no query sees may hold anything.
template <class Value, class BeforeStrip>
INLINE void add_values(Value value, BeforeStrip before_strip, uint32_t seen, const float* weights, float* out, int64_t width,
                       int64_t queries) {
  for (int cell = 0; cell < kPage; cell += kStrip) {
    before_strip(cell / kStrip);
    const uint32_t strip = seen >> cell & 0xff;
    if (!strip) continue;
    const auto weight = [&](int k, int column) { return strip >> k & 1 ? value(cell + k, column) : Floats{}; };
    multiply_strip(weight, weights + cell, kPage, out, width, queries);
  }
}

template <CacheFormat Kind>
void attend(const Attention& op, const QueryGroup& group, float* scratch) {
  const int64_t n = group.count, key_width = op.keys.width, width = ceil_div(op.value_dim, kRun) * kRun;
  float *q = scratch, *out = scratch + n * key_width;
  std::memset(scratch, 0, n * (key_width + width) * sizeof(float));
  Softmax softmax[kQueries];
  int64_t first = INT32_MAX, last = 0, prefix = 0;
  for (int64_t i = 0; i < n; ++i) {
    const QueryGroup::Query& query = group.queries[i];
    for (int64_t j = 0; j < op.key_dim; ++j) q[i * key_width + j] = query.q[j] * op.scale;
    softmax[i] = query.sink_logit ? Softmax{Floats{1}, *query.sink_logit} : Softmax{Floats{}, -__FLT_MAX__};
    if (query.first < first) first = query.first;
    if (query.cell > last) last = query.cell;
    if (query.prefix > prefix) prefix = query.prefix;
  }

  for (int64_t start = 0; start <= last; start += kPage) {
    if (start >= prefix && start + kPage <= first) start = first / kPage * kPage;
    if (start > last) break;
    const int64_t page = group.table[start / kPage];
    if (page < 0 || page >= op.pages) continue;
    uint32_t visible[kQueries], seen = 0;
    for (int64_t i = 0; i < n; ++i) seen |= visible[i] = visible_cells(op, group.queries[i], start);
    if (!seen) continue;
    const PageReader<Kind> keys(op.keys, page * op.kv_heads + group.kv_head);
    // Pages lie apart, so the processor cannot foresee the next: this head's, or the next head's first.
    const bool is_last = start + kPage > last;
    const int64_t next_page = group.table[is_last ? (prefix ? 0 : first / kPage) : start / kPage + 1];
    const int64_t next = next_page * op.kv_heads + group.kv_head + is_last;
    const bool has_next = next >= 0 && next < op.pages * op.kv_heads;
    const PageReader<Kind> next_keys(op.keys, has_next * next), next_values(op.values, has_next * next);

    alignas(64) float scores[kQueries * kPage];
    std::memset(scores, 0, n * kPage * sizeof(float));
    for (int64_t j = 0; j < op.key_dim; j += kStrip) {
      next_keys.prefetch(j / kStrip);
      multiply_strip([&](int k, int cell) { return keys.key(j + k, cell); }, q + j, key_width, scores, kPage, n);
    }
    for (int64_t i = 0; i < n; ++i) {
      softmax[i].absorb(scores + i * kPage, visible[i], op.softcap, out + i * width, width);
    }

    for (int64_t j = 0; j < width; j += kRun) {
      if (op.values.width) {
        const PageReader<Kind> values(op.values, page * op.kv_heads + group.kv_head);
        add_values([&](int cell, int i) { return values.value(cell, j + i); },
                   [&](int strip) { next_values.prefetch(j / kStrip + strip); }, seen, scores, out + j, width, n);
        continue;
      }
      alignas(64) float turned[kPage][kRun];
      for (int i = 0; i < kRun; ++i) {
        for (int cell = 0; cell < kPage; cell += kLanes) {
          const Floats lanes = keys.key(j + i, cell);
          for (int lane = 0; lane < kLanes; ++lane) turned[cell + lane][i] = lanes[lane];
        }
      }
      add_values([&](int cell, int i) { return load<Floats>(&turned[cell][i]); }, [](int) {}, seen, scores,
                 out + j, width, n);
    }
  }

  for (int64_t i = 0; i < n; ++i) {
    const float sum = total(softmax[i].sums);
    for (int64_t j = 0; j < op.value_dim; ++j) group.queries[i].out[j] = out[i * width + j] / sum;
  }
}

}  // namespace
}  // namespace jaxir
