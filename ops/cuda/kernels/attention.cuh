// Attention over the paged cache, with a running softmax. A query is one head of one row, and a warp takes a tile of
// 16 that share their keys through one page after another, straight from memory into mma's operands.
//
// With g = lane / 4 and t = lane % 4, a lane has the queries g and g + 8. For them it holds the scores of the page's
// cells from 8t, and of each run of the output the dimensions from 8t: eight of each.
#pragma once

#include "cache.cuh"

constexpr int kWarps = 4, kThreads = kWarps * kWarp;
constexpr float kLowest = -F32::kLargest;

// One element of an output, over some of the cells.
struct alignas(16) Softmax {
  float peak, total, sum;

  void absorb(const Softmax& other) {
    const float top = fmaxf(peak, other.peak), mine = __expf(peak - top), theirs = __expf(other.peak - top);
    *this = {top, total * mine + other.total * theirs, sum * mine + other.sum * theirs};
  }
};

// The grid is (groups by their blocks of queries, heads by their slices of `kValueRuns`, splits of the length).
// A block has `kTiles` tiles, and its other warps share the pages. The split that finishes last adds up all of them.
template <class Format, int kKeyRuns, int kValueRuns, int kTiles>
struct Attend {
  static constexpr int kShares = kWarps / kTiles, kQueries = 16 * kTiles, kSlice = kValueRuns * kRun;

  Pool<Format> pool;
  const float* q;  // [groups, span, heads, sharing, key_dim]
  int span, sharing, key_dim, value_dim;
  ByRow sequence, own, first, prefix;
  const u8* chunks;  // [groups, span, chunk_count]
  int chunk_count, chunk;
  const float *scale, *softcap, *sink_logits;
  int* tickets;     // one for each block of a split, at 0
  float* partials;  // for each of those, Softmax[splits, queries, kSlice]
  float* out;
  float* log_totals;  // if wanted, the logarithm of each query's denominator

  struct Shared {
    union {
      Vector<u32, 4> queries[kTiles][2 * kKeyRuns][kWarp];
      float sums[kShares][kQueries][kSlice + 1];
    };
    float peaks[kShares][kQueries], totals[kShares][kQueries];
    int ticket;
  };

  // What a row sees, which is nothing for padding.
  struct Sight {
    int row, own, first, prefix;
  };

  // The pages that any of the block's rows sees: `leading` from the start, and the rest after a gap.
  struct Pages {
    int leading, gap, count;
    int operator[](int index) const { return index < leading ? index : index + gap; }
  };

  struct Progress {
    float peak[2] = {kLowest, kLowest}, total[2] = {}, sums[kValueRuns][4][4] = {};
  };

  int blocks() const { return ceil_div(span * sharing, kQueries); }
  int slices() const { return ceil_div(value_dim, kSlice); }
  int group() const { return blockIdx.x / blocks(); }
  int head() const { return blockIdx.y / slices(); }
  int first_dim() const { return blockIdx.y % slices() * kSlice; }
  int first_query() const { return blockIdx.x % blocks() * kQueries; }
  int queries() const { return min(span * sharing - first_query(), kQueries); }
  int row_of(int query) const { return group() * span + (first_query() + query) / sharing; }
  int head_of(int query) const { return head() * sharing + (first_query() + query) % sharing; }
  i64 place_of(int query) const { return i64(row_of(query)) * pool.heads * sharing + head_of(query); }
  static int query_of_lane(int half) { return warp() % kTiles * 16 + half * 8 + lane() / 4; }

  void run() const {
    const Pages pages = pages_seen();
    const int splits = max(1, min(ceil_div(pages.count, kShares), int(gridDim.z)));
    if (blockIdx.z >= splits) return;
    read_queries();
    const Sight sights[] = {sight(query_of_lane(0)), sight(query_of_lane(1))};
    Progress progress;
#pragma unroll 1
    for (int i = blockIdx.z * kShares + warp() / kTiles; i < pages.count; i += splits * kShares) {
      absorb(pages[i] * kPage, sights, progress);
    }
    publish(progress);
    combine(splits);
  }

  Sight sight(int query) const {
    if (query >= queries()) return {0, -1, 0, 0};
    const int row = row_of(query), start = max(first[row], 0);
    if (!within(own[row], pool.width * kPage) || start > own[row]) return {0, -1, 0, 0};
    return {row, own[row], start, max(0, min(prefix[row], start))};
  }

  Pages pages_seen() const {
    int before = 0, from = pool.width * kPage, to = -1;
    for (int query = lane(); query < kQueries; query += kWarp) {
      const Sight seen = sight(query);
      if (seen.own >= 0) before = max(before, seen.prefix), from = min(from, seen.first), to = max(to, seen.own);
    }
    const auto most = [](int value) { return across_lanes(value, [](int a, int b) { return max(a, b); }); };
    const int leading = ceil_div(most(before), kPage), gap = max(-most(-from) / kPage - leading, 0);
    return {leading, gap, ceil_div(most(to) + 1, kPage) - gap};
  }

  void read_queries() const {
    for (int step = warp() / kTiles; step < 2 * kKeyRuns; step += kShares) {
      Vector<u32, 4> pairs;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int query = query_of_lane(i % 2), dim = step / 2 * kRun + lane() % 4 * 8 + step % 2 * 4 + i / 2 * 2;
        const auto value = [&](int at) { return query < queries() && at < key_dim ? q[place_of(query) * key_dim + at] : 0; };
        pairs[i] = pair_of(value(dim), value(dim + 1));
      }
      shared<Shared>().queries[warp() % kTiles][step][lane()] = pairs;
    }
    __syncthreads();
  }

  // A bit for each of the eight cells from `start`.
  u32 visible(const Sight& seen, int start) const {
    const auto below = [&](int end) { return (1u << max(0, min(end - start, 8))) - 1; };
    u32 bits = below(seen.own + 1) & (below(seen.prefix) | ~below(seen.first));
    for (int i = 0; chunks && i < 8; ++i) {
      const int index = (start + i) / chunk;
      const bool chosen = index < chunk_count && chunks[i64(seen.row) * chunk_count + index];
      if (!chosen && index != seen.own / chunk) bits &= ~(1u << i);
    }
    return bits;
  }

  void absorb(int start, const Sight (&sights)[2], Progress& progress) const {
    const int page = pool.page(sequence[group() * span], start), mine = start + lane() % 4 * 8;
    const u32 seen[] = {visible(sights[0], mine), visible(sights[1], mine)};
    if (!ballot(seen[0] | seen[1]) || page < 0) return;
    float scores[4][4] = {};
    score(pool.sheet(pool.keys, page, head()), scores);
    u32 weights[2][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) weigh(half, seen[half], scores, progress, weights[half]);
    const Sheet values = pool.sheet(pool.values.runs ? pool.values : pool.keys, page, head());
    if (!ballot((sights[0].own >= 0 && seen[0] != 255) || (sights[1].own >= 0 && seen[1] != 255))) {
      mix<false>(values, weights, progress);
      return;
    }
    const u32 spoilt = across_lanes<4>(mix<true>(values, weights, progress), [](u32 a, u32 b) { return a | b; });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (seen[half] & spoilt) progress.total[half] = not_a_number();
    }
  }

  // The pair of element `index` of each.
  static u32 zip(const Vector<u32, 2>& a, const Vector<u32, 2>& b, int index) {
    return __byte_perm(a[index / 2], b[index / 2], index % 2 ? 0x7632 : 0x5410);
  }

  // Column n of tile i is the cell 4n + i, so a lane reads four neighbouring cells at once.
  void score(const Sheet& keys, float (&scores)[4][4]) const {
#pragma unroll 8
    for (int step = 0; step < 2 * kKeyRuns; ++step) {
      Vector<u32, 2> k[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        k[i] = Format::read(keys, true, lane() / 4 * 4, step / 2 * kRun + lane() % 4 * 8 + step % 2 * 4 + i);
      }
      const auto a = shared<Shared>().queries[warp() % kTiles][step][lane()];
#pragma unroll
      for (int i = 0; i < 4; ++i) mma(scores[i], a.at, {zip(k[0], k[1], i), zip(k[2], k[3], i)});
    }
  }

  void weigh(int half, u32 seen, const float (&scores)[4][4], Progress& progress, u32 (&weights)[4]) const {
    float mine[8], top = progress.peak[half];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      mine[i] = scores[i % 4][2 * half + i / 4] * *scale;
      if (softcap) mine[i] = *softcap * tanhf(mine[i] / *softcap);
      if (seen >> i & 1) top = fmaxf(top, mine[i]);
    }
    top = across_lanes<1, 4>(top, [](float a, float b) { return fmaxf(a, b); });
    const float shrink = __expf(progress.peak[half] - top);
    progress.peak[half] = top;
    progress.total[half] *= shrink;
#pragma unroll
    for (int i = 0; i < 8; ++i) progress.total[half] += mine[i] = seen >> i & 1 ? __expf(mine[i] - top) : 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) weights[i] = pair_of(mine[2 * i], mine[2 * i + 1]);
#pragma unroll
    for (int i = 0; i < 8 * kValueRuns; ++i) progress.sums[i / 8][i % 4][2 * half + i / 4 % 2] *= shrink;
  }

  // A cell that a row does not see may hold anything, and zero times NaN is not zero. So in such a page values that
  // are not finite count as 0, and the result has a bit for each of the lane's cells that held one.
  template <bool kPartly>
  u32 mix(const Sheet& values, const u32 (&weights)[2][4], Progress& progress) const {
    u32 spoilt = 0;
#pragma unroll
    for (int step = 0; step < 2 * kValueRuns; ++step) {
      const int run = step / 2, half = step % 2, cell = lane() % 4 * 8 + half * 4;
      const int dim = min(first_dim() / kRun + run, values.runs - 1) * kRun + lane() / 4 * 4;
      Vector<u32, 2> v[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        v[i] = pool.values.runs ? Format::read(values, false, cell + i, dim) : Format::read(values, true, cell, dim + i);
      }
      const u32 a[] = {weights[0][2 * half], weights[1][2 * half], weights[0][2 * half + 1], weights[1][2 * half + 1]};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        u32 b[2];
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          b[j] = pool.values.runs ? zip(v[2 * j], v[2 * j + 1], i) : v[i][j];
          const u32 flags = kPartly ? ((b[j] & 0x7f807f80) + 0x00800080) >> 15 & 0x10001 : 0;
          b[j] &= ~(flags * 0xffff);
          spoilt |= ((flags | flags >> 15) & 3) << (4 * half + 2 * j);
        }
        mma(progress.sums[run][i], a, b);
      }
    }
    return spoilt;
  }

  void publish(const Progress& progress) const {
    Shared& memory = shared<Shared>();
    const int share = warp() / kTiles;
    __syncthreads();  // the queries' memory is used again
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = query_of_lane(half);
      const float total = sum_lanes<1, 4>(progress.total[half]);
      if (lane() % 4 == 0) memory.peaks[share][query] = progress.peak[half], memory.totals[share][query] = total;
#pragma unroll
      for (int i = 0; i < 8 * kValueRuns; ++i) {
        memory.sums[share][query][i / 8 * kRun + lane() % 4 * 8 + i % 8] = progress.sums[i / 8][i % 4][2 * half + i / 4 % 2];
      }
    }
    __syncthreads();
  }

  // Shares and splits are added in their own order, whichever finishes first.
  void combine(int splits) const {
    Shared& memory = shared<Shared>();
    const int block = blockIdx.y * gridDim.x + blockIdx.x, size = min(span * sharing, kQueries) * kSlice;
    const auto partial = [&](int split, int i) -> Softmax& {
      return reinterpret_cast<Softmax*>(partials)[(i64(block) * gridDim.z + split) * size + i];
    };
    for (int i = threadIdx.x; i < queries() * kSlice; i += kThreads) {
      Softmax whole = {kLowest, 0, 0};
#pragma unroll
      for (int share = 0; share < kShares; ++share) {
        const int query = i / kSlice;
        whole.absorb({memory.peaks[share][query], memory.totals[share][query], memory.sums[share][query][i % kSlice]});
      }
      if (!partials || splits == 1) finish(i, whole);
      else partial(blockIdx.z, i) = whole;
    }
    if (!partials || splits == 1) return;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) memory.ticket = atomicAdd(tickets + block, 1);
    __syncthreads();
    if (memory.ticket != splits - 1) return;
    __threadfence();
    for (int i = threadIdx.x; i < queries() * kSlice; i += kThreads) {
      Softmax whole = {kLowest, 0, 0};
#pragma unroll 8
      for (int split = 0; split < splits; ++split) whole.absorb(partial(split, i));
      finish(i, whole);
    }
  }

  void finish(int element, Softmax whole) const {
    const int query = element / kSlice, dim = first_dim() + element % kSlice;
    const bool sees = whole.total != 0;
    if (sink_logits) whole.absorb({sink_logits[head_of(query)], 1, 0});
    if (dim < value_dim) out[place_of(query) * value_dim + dim] = sees ? whole.sum / whole.total : 0;
    if (log_totals && dim == 0) log_totals[place_of(query)] = whole.peak + logf(whole.total);
  }
};
