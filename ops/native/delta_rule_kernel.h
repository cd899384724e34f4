// The delta rule for one head. Columns of the state never meet, so a strip of them runs through all the
// rows while it is in the first cache. Sums ascend and nothing fuses, whatever the strip's width.
#pragma once

namespace jaxir {
namespace {

// The rows of a term that one head of the state reads.
struct HeadTerm {
  const float* first;
  int64_t stride;

  HeadTerm(const Term& term, int64_t head, int64_t heads)
      : first(term.data + head * term.heads / heads * term.width), stride(term.heads * term.width) {}
  const float* operator[](int64_t row) const { return first + row * stride; }
};

// `Count` vectors or single numbers, from column `at`.
template <bool Erases, class Lanes, int Count>
INLINE void delta_rule_strip(const DeltaRule& op, const DeltaHead& head, int64_t at) {
  constexpr int kStep = sizeof(Lanes) / sizeof(float);
  const int64_t keys = op.key_dim, width = op.value_dim, decay_step = op.decay.width > 1;
  const auto own = [&](const Term& term) { return HeadTerm(term, head.index, op.heads); };
  const HeadTerm values = own(op.value), decays = own(op.decay), probes = own(op.probe), erases = own(op.erase);
  const HeadTerm written = own(op.key), queries = own(op.query);
  const float* before = head.before + at;
  float* after = head.after + at;
  bool cold = true;
  for (int64_t row = 0; row < op.rows; ++row) {
    if (op.sequence[row] != head.sequence) continue;
    const float *decay = decays[row], *probe = probes[row], *erase = erases[row];
    const float *key = written[row], *query = queries[row];

    Lanes held[Count] = {}, recalled[Count] = {}, value[Count];
    UNROLL for (int v = 0; v < Count; ++v) value[v] = load<Lanes>(values[row] + at + v * kStep);
    for (int64_t i = 0; Erases && i < keys; ++i) {
      UNROLL for (int v = 0; v < Count; ++v) {
        held[v] += probe[i] * load<Lanes>(before + i * width + v * kStep);
      }
    }
    for (int64_t i = 0; i < keys; ++i) {
      const float d = decay[i * decay_step], e = Erases ? erase[i] : 0, k = key[i], q = query[i];
      UNROLL for (int v = 0; v < Count; ++v) {
        Lanes next = d * load<Lanes>(before + i * width + v * kStep);
        if (Erases) next += e * held[v];
        next += k * value[v];
        store(after + i * width + v * kStep, next);
        recalled[v] += q * next;
        if (cold) __builtin_prefetch(before + (keys + i) * width + v * kStep, 0, 2);  // the next head
      }
    }
    float* out = op.out + (row * op.heads + head.index) * width + at;
    UNROLL for (int v = 0; v < Count; ++v) store(out + v * kStep, recalled[v]);
    before = after;
    cold = false;
  }
}

template <bool Erases>
void delta_rule_strips(const DeltaRule& op, const DeltaHead& head) {
  int64_t at = 0;
  for (; at + 4 * kLanes <= op.value_dim; at += 4 * kLanes) delta_rule_strip<Erases, Floats, 4>(op, head, at);
  for (; at + kLanes <= op.value_dim; at += kLanes) delta_rule_strip<Erases, Floats, 1>(op, head, at);
  for (; at < op.value_dim; ++at) delta_rule_strip<Erases, float, 1>(op, head, at);
}

void delta_rule(const DeltaRule& op, const DeltaHead& head) {
  op.erase.data ? delta_rule_strips<true>(op, head) : delta_rule_strips<false>(op, head);
}

}  // namespace
}  // namespace jaxir
