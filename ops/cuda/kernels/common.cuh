// What all kernels share. A kernel is a struct: Python fills in its members by name, with pointers to a call's
// buffers and with constants, and calls `run`. A member that it leaves out is null, and its code is dropped.
// Shapes are checked while tracing; indices are data, so they are clamped or skipped here.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;

constexpr int kWarp = 32;
constexpr int kRun = 32;  // consecutive values of a matrix's row or a cached vector that are stored together

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
inline int clamp(int index, int size) { return max(0, min(index, size - 1)); }
inline bool within(int index, int size) { return u32(index) < u32(size); }
inline float not_a_number() { return __uint_as_float(0x7fc00000); }

inline int lane() { return threadIdx.x % kWarp; }
inline int warp() { return threadIdx.x / kWarp; }

// Moves by the widest instructions that its size allows, and so must lie on such a boundary.
template <class T, int kSize>
struct alignas(sizeof(T) * kSize < 16 ? sizeof(T) * kSize : 16) Vector {
  T at[kSize];
  T& operator[](int i) { return at[i]; }
  const T& operator[](int i) const { return at[i]; }
};

template <class T, int kSize>
Vector<T, kSize> load(const void* from) {
  return *static_cast<const Vector<T, kSize>*>(from);
}

template <class T, int kSize>
void store(void* to, const Vector<T, kSize>& values) {
  *static_cast<Vector<T, kSize>*>(to) = values;
}

// Over the lanes that differ only in the bits from `kFirst` up to below `kEnd`. They all get the result.
template <int kFirst = 1, int kEnd = kWarp, class T, class Combine>
T across_lanes(T value, Combine combine) {
#pragma unroll
  for (int bit = kFirst; bit < kEnd; bit *= 2) value = combine(value, shuffle(value, lane() ^ bit));
  return value;
}

template <int kFirst = 1, int kEnd = kWarp, class T>
T sum_lanes(T value) {
  return across_lanes<kFirst, kEnd>(value, [](T a, T b) { return a + b; });
}

// Calls `visit(index)` for the entries of a list that are wanted, in order, with the whole warp.
template <class Wanted, class Visit>
void for_each_wanted(int size, Wanted wanted, Visit visit) {
  for (int start = 0; start < size; start += kWarp) {
    for (u32 found = ballot(start + lane() < size && wanted(start + lane())); found; found &= found - 1) {
      visit(start + __ffs(found) - 1);
    }
  }
}

// The float types that matrices and caches are stored in. `pairs` reads twice `kPairs` neighbours as bf16.
struct F32 {
  using Stored = float;
  static constexpr float kLargest = 0x1.fffffep127f;
  static float narrow(float value) { return value; }

  template <int kPairs>
  static Vector<u32, kPairs> pairs(const float* from) {
    const auto values = load<float, 2 * kPairs>(from);
    Vector<u32, kPairs> result;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) result[i] = pair_of(values[2 * i], values[2 * i + 1]);
    return result;
  }
};

struct F16 {
  using Stored = u16;
  static constexpr float kLargest = 65504;
  static u16 narrow(float value) { return to_half(value); }

  template <int kPairs>
  static Vector<u32, kPairs> pairs(const u16* from) {
    auto result = load<u32, kPairs>(from);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) result[i] = pair_of(from_half(result[i]), from_half(result[i] >> 16));
    return result;
  }
};

struct BF16 {
  using Stored = u16;
  static constexpr float kLargest = 0x1.fep127f;
  static u16 narrow(float value) { return pair_of(value, 0); }

  template <int kPairs>
  static Vector<u32, kPairs> pairs(const u16* from) {
    return load<u32, kPairs>(from);
  }
};
