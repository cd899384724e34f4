// The paged cache of cache.py: how its formats are read and written, and the kernel that stores rows.
#pragma once

#include "common.cuh"

constexpr int kPage = 32;

// One head's keys or values in one page. Keys are [width, kPage], and values [kPage, width].
struct Sheet {
  u8* codes;
  u16* scales;  // likewise, with a run in place of a value
  int runs;
};

// What a format cannot hold is stored as NaN.
template <class Type>
auto narrow(float value) {
  return Type::narrow(fabsf(value) <= Type::kLargest ? value : not_a_number());
}

// A format reads four neighbours as pairs: the cells of a key's dimension, or the dimensions of a cell's value.
// A warp writes a run, with a dimension in each lane.
template <class Type>
struct FloatCache {
  using Stored = Type::Stored;
  static constexpr int kRunBytes = kRun * sizeof(Stored);

  static Stored* at(const Sheet& sheet, bool key, int cell, int dim) {
    return reinterpret_cast<Stored*>(sheet.codes) + (key ? dim * kPage + cell : cell * sheet.runs * kRun + dim);
  }

  static Vector<u32, 2> read(const Sheet& sheet, bool key, int cell, int dim) {
    return Type::template pairs<2>(at(sheet, key, cell, dim));
  }

  static void write(const Sheet& sheet, bool key, int cell, int run, float value) {
    *at(sheet, key, cell, run * kRun + lane()) = narrow<Type>(value);
  }
};

template <int kBits>
struct QuantisedCache {
  static constexpr int kRunBytes = kRun * kBits / 8, kZero = 1 << (kBits - 1);

  static u8* code(const Sheet& sheet, bool key, int cell, int dim) {
    const int byte = dim / kRun * kRunBytes + dim % kRunBytes;
    return sheet.codes + (key ? byte * kPage + cell : cell * sheet.runs * kRunBytes + byte);
  }

  static u16* scale(const Sheet& sheet, bool key, int cell, int run) {
    return sheet.scales + (key ? run * kPage + cell : cell * sheet.runs + run);
  }

  static Vector<u32, 2> read(const Sheet& sheet, bool key, int cell, int dim) {
    const u32 codes = load<u32, 1>(code(sheet, key, cell, dim))[0] >> dim % kRun / kRunBytes * kBits;
    const u16* first = scale(sheet, key, cell, dim / kRun);
    const auto scales = key ? load<u16, 4>(first) : Vector<u16, 4>{*first, *first, *first, *first};
    const auto value = [&](int i) { return (int(codes >> 8 * i & (2 * kZero - 1)) - kZero) * from_half(scales[i]); };
    return {pair_of(value(0), value(1)), pair_of(value(2), value(3))};
  }

  // The first value of the largest magnitude becomes the code 0. As bits, NaN is the largest.
  static void write(const Sheet& sheet, bool key, int cell, int run, float value) {
    const int size = __float_as_uint(fabsf(value));
    const int largest = across_lanes(size, [](int a, int b) { return max(a, b); });
    const u16 step = narrow<F16>(shuffle(value, __ffs(ballot(size == largest)) - 1) / -kZero);
    const float level = from_half(step) == 0 ? 0 : rintf(value / from_half(step));
    int byte = fminf(fmaxf(level + kZero, 0), 2 * kZero - 1);
    if (kBits == 4) byte |= shuffle(byte, lane() + 16) << 4;
    if (lane() < kRunBytes) *code(sheet, key, cell, run * kRun + lane()) = byte;
    if (lane() == 0) *scale(sheet, key, cell, run) = step;
  }
};

template <class Format>
struct Pool {
  struct Plane {
    const void* codes;  // [layers, pages, heads, ...]
    const u16* scales;
    int runs;
  } keys, values;  // with no runs of values, a value is the start of its key
  const int* layer;
  const int* table;  // [sequences, width]
  int layers, pages, heads, sequences, width;

  // The page that holds a cell, or -1.
  int page(int sequence, int cell) const {
    if (!within(sequence, sequences) || !within(cell, width * kPage)) return -1;
    const int found = table[i64(sequence) * width + cell / kPage];
    return within(found, pages) ? found : -1;
  }

  Sheet sheet(const Plane& plane, int page, int head) const {
    const i64 runs = ((i64(clamp(*layer, layers)) * pages + page) * heads + head) * kPage * plane.runs;
    return {(u8*)plane.codes + runs * Format::kRunBytes, plane.scales ? (u16*)plane.scales + runs : nullptr, plane.runs};
  }
};

// A number for each row, or for each `sharing` rows in turn.
struct ByRow {
  const int* numbers;
  int sharing;
  int operator[](int row) const { return numbers[row / sharing]; }
};

// The grid is (rows, heads). It also clears the tickets of the attention that follows, which saves a launch.
template <class Format, int kWarps>
struct Store {
  Pool<Format> pool;
  const float *k, *v;  // [rows, heads, key_dim or value_dim]
  int key_dim, value_dim;
  ByRow sequence, own, copy;
  int* tickets;
  int ticket_count;

  void run() const {
    const int row = blockIdx.x, head = blockIdx.y, threads = kWarps * kWarp;
    for (int i = (row * pool.heads + head) * threads + threadIdx.x; i < ticket_count; i += gridDim.x * pool.heads * threads) {
      tickets[i] = 0;
    }
    if (own[row] < 0) return;
    write(row, head, own[row]);
    write(row, head, copy[row]);
  }

  void write(int row, int head, int cell) const {
    const int page = pool.page(sequence[row], cell);
    if (page < 0) return;
    for (int index = warp(); index < pool.keys.runs + pool.values.runs; index += kWarps) {
      const bool key = index < pool.keys.runs;
      const int run = key ? index : index - pool.keys.runs, dim = run * kRun + lane(), size = key ? key_dim : value_dim;
      const float value = dim < size ? (key ? k : v)[(i64(row) * pool.heads + head) * size + dim] : 0;
      const Sheet sheet = key ? pool.sheet(pool.keys, page, head) : pool.sheet(pool.values, page, head);
      Format::write(sheet, key, cell % kPage, run, value);
    }
  }
};
