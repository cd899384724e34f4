// The delta rule for one head. Columns of the state never meet, so a strip of them runs through all the
// rows while it is in the first cache. Sums ascend and nothing fuses, whatever the strip's width.
#pragma once

namespace jaxir {
namespace {

// `Count` vectors or single numbers, from column `at`.
template <class Lanes, int Count>
INLINE void delta_rule_strip(const DeltaRule& op, const DeltaHead& head, int64_t at) {
  constexpr int kStep = sizeof(Lanes) / sizeof(float);
  const int64_t keys = op.key_dim, width = op.value_dim;
  const float* before = head.before + at;
  float* after = head.after + at;
  bool cold = true;
  for (int64_t row = 0; row < op.rows; ++row) {
    if (op.sequence[row] != head.sequence) continue;
    const int64_t place = row * op.heads + head.index;
    const float *decay = op.decay + place * keys, *probe = op.probe + place * keys;
    const float *erase = op.erase + place * keys, *key = op.key + place * keys;
    const float* query = op.query + place * keys;

    Lanes held[Count] = {}, recalled[Count] = {}, value[Count];
    UNROLL for (int v = 0; v < Count; ++v) value[v] = load<Lanes>(op.value + place * width + at + v * kStep);
    for (int64_t i = 0; i < keys; ++i) {
      UNROLL for (int v = 0; v < Count; ++v) {
        held[v] += probe[i] * load<Lanes>(before + i * width + v * kStep);
      }
    }
    for (int64_t i = 0; i < keys; ++i) {
      const float d = decay[i], e = erase[i], k = key[i], q = query[i];
      UNROLL for (int v = 0; v < Count; ++v) {
        const Lanes next = d * load<Lanes>(before + i * width + v * kStep) + e * held[v] + k * value[v];
        store(after + i * width + v * kStep, next);
        recalled[v] += q * next;
        if (cold) __builtin_prefetch(before + (keys + i) * width + v * kStep, 0, 2);  // the next head
      }
    }
    UNROLL for (int v = 0; v < Count; ++v) store(op.out + place * width + at + v * kStep, recalled[v]);
    before = after;
    cold = false;
  }
}

void delta_rule(const DeltaRule& op, const DeltaHead& head) {
  int64_t at = 0;
  for (; at + 4 * kLanes <= op.value_dim; at += 4 * kLanes) delta_rule_strip<Floats, 4>(op, head, at);
  for (; at + kLanes <= op.value_dim; at += kLanes) delta_rule_strip<Floats, 1>(op, head, at);
  for (; at < op.value_dim; ++at) delta_rule_strip<float, 1>(op, head, at);
}

}  // namespace
}  // namespace jaxir
