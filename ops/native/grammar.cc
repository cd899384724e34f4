// Token masks. XLA spends a dozen calls on each byte of a walk, which here is a few instructions.
#include "ops.h"
#include "threads.h"

namespace jaxir {
namespace {

void mask(const Tables& t, const Automaton& automaton, const Cursor& c, uint8_t* __restrict allowed) {
  const Automaton::Shortcut shortcut = automaton.shortcut(c);
  const uint8_t *is_end = t.is_end.data, *kinds = t.kinds.data;
  const int32_t* characters = t.characters.data;
  for (int64_t i = 0, size = t.kinds.size; i < size; ++i) {
    allowed[i] = shortcut.allows(is_end[i], kinds[i], characters[i]);
  }

  const auto decide = [&](const Clamped<int32_t>& ids, int64_t start, int64_t count) {
    for (int64_t i = start; i < start + count; ++i) allowed[nearest(ids[i], t.kinds.size)] = automaton.allows(c, ids[i]);
  };
  decide(t.suspects, shortcut.suspects_start, shortcut.suspects_size);
  if (shortcut.kinds == kAnyKind) return;
  int32_t firsts[256];
  for (int byte = 0; byte < 256; ++byte) firsts[byte] = automaton.find_move(c, byte).bits;
  for (int64_t g = 0; g < t.group_size.size; ++g) {
    const int32_t first = firsts[t.group_first[g] & 255], second = t.group_second[g];
    if (!first || !shortcut.is_unsure(t.group_kinds[g], t.group_longest[g])) continue;
    if (second == kEnd || automaton.at(first & kTarget, second)) decide(t.order, t.group_start[g], t.group_size[g]);
  }
}

}  // namespace

void run(const Mask& op) {
  parallel_for(op.rows, true, [&](int64_t row) {
    mask(op.tables, Automaton(op.tables, row), op.states[row], op.allowed + row * op.tables.kinds.size);
  });
}

void run(const Advance& op) {
  for (int64_t row = 0; row < op.rows; ++row) op.out[row] = Automaton(op.tables, row).after(op.states[row], op.tokens[row]);
}

}  // namespace jaxir
