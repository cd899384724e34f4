// Token masks. XLA spends a dozen calls on each byte of a walk, which here is a few instructions.
#include <algorithm>
#include <cstring>

#include "ops.h"
#include "threads.h"

namespace jaxir {
namespace {

// The table's layout, which grammar/layout.py explains.
constexpr int kDepth = 32, kEnd = 256, kUnlimited = 1 << 30, kAnyKind = 127;
constexpr int32_t kTarget = (1 << 20) - 1, kPush = 1 << 20, kPop = 1 << 21, kCount = 1 << 22,
                  kVerbatim = 1 << 23;
constexpr int kHeadroomShift = 24;
enum Column {
  kFrame = 257,
  kCeiling,
  kKinds,
  kRunLength,
  kRoom,
  kSlack,
  kHeadroom,
  kSuspectsStart,
  kSuspectsSize,
  kReturn,
  kColumns
};

struct Cursor {
  int32_t node, characters, depth, stack[kDepth];
};
static_assert(sizeof(Cursor) == kGrammarState * sizeof(int32_t));

class Automaton {
 public:
  Automaton(const Tables& tables, int64_t row) : t_(tables), base_(tables.base[row]) {}

  int32_t at(int64_t node, int column) const { return t_.pool[(base_ + node) * kColumns + column]; }

  struct Move {
    int32_t reader, bits;
    bool popped;  // a rule had to end first
  };

  Move find_move(const Cursor& c, int symbol) const {
    const int32_t bits = at(c.node, symbol);
    if (!(bits & kPop)) return {c.node, bits, false};
    const int32_t reader = at(c.stack[std::clamp(c.depth - 1, 0, kDepth - 1)] + (bits & kTarget), kReturn);
    return {reader, at(reader, symbol), true};
  }

  // Read a token, and say whether it was legal. If not, the cursor is left part of the way through.
  bool walk(Cursor& c, int32_t token) const {
    const int32_t needed = t_.is_control[token] ? kVerbatim : 0;
    for (int64_t i = t_.start[token], end = i + t_.length[token]; i < end; ++i) {
      const auto [reader, bits, popped] = find_move(c, t_.data[i]);
      c.node = bits & kTarget;
      c.depth -= popped;
      c.characters = (popped ? 0 : c.characters) + bool(bits & kCount);
      if (c.depth >= bits >> kHeadroomShift || c.characters > at(c.node, kCeiling)) return false;
      if ((bits & needed) != needed) return false;
      if (bits & kPush) c.stack[std::clamp(c.depth++, 0, kDepth - 1)] = at(reader, kFrame);
    }
    return true;
  }

  void mask(const Cursor& c, uint8_t* __restrict allowed) const {
    const int32_t kinds = c.depth < at(c.node, kHeadroom) ? at(c.node, kKinds) : 0;
    const int32_t room = at(c.node, kRoom) - c.characters, slack = at(c.node, kSlack);
    const int32_t most = std::min(at(c.node, kRunLength), room), sure = slack > 0 ? room - slack : kUnlimited;
    const Move end = find_move(c, kEnd);
    const uint8_t complete = c.depth - end.popped < end.bits >> kHeadroomShift;
    const uint8_t *is_end = t_.is_end.data, *token_kinds = t_.kinds.data;
    const int32_t* characters = t_.characters.data;
    for (int64_t i = 0, size = t_.kinds.size; i < size; ++i) {
      allowed[i] =
          (is_end[i] & complete) | (!is_end[i] & !(token_kinds[i] & ~kinds) & (characters[i] <= most));
    }

    const auto decide = [&](const Clamped<int32_t>& ids, int64_t start, int64_t count) {
      for (int64_t i = start; i < start + count; ++i) {
        Cursor copy = c;
        allowed[std::clamp<int64_t>(ids[i], 0, t_.kinds.size - 1)] = walk(copy, ids[i]);
      }
    };
    decide(t_.suspects, base_ + at(c.node, kSuspectsStart), at(c.node, kSuspectsSize));
    if (kinds == kAnyKind) return;
    int32_t firsts[256];
    for (int byte = 0; byte < 256; ++byte) firsts[byte] = find_move(c, byte).bits;
    for (int64_t g = 0; g < t_.group_size.size; ++g) {
      const int32_t first = firsts[t_.group_first[g] & 255], second = t_.group_second[g];
      if (!first || !(t_.group_kinds[g] & ~kinds || t_.group_longest[g] > sure)) continue;
      if (second == kEnd || at(first & kTarget, second))
        decide(t_.order, t_.group_start[g], t_.group_size[g]);
    }
  }

 private:
  const Tables& t_;
  const int64_t base_;
};

Cursor cursor(const int32_t* states, int64_t row) {
  Cursor c;
  std::memcpy(&c, states + row * kGrammarState, sizeof c);
  return c;
}

}  // namespace

void run(const Mask& op) {
  parallel_for(op.rows, true, [&](int64_t row) {
    Automaton(op.tables, row).mask(cursor(op.states, row), op.allowed + row * op.tables.kinds.size);
  });
}

void run(const Advance& op) {
  for (int64_t row = 0; row < op.rows; ++row) {
    Cursor c = cursor(op.states, row);
    const int32_t token = op.tokens[row];
    if (token < 0 || token >= op.tables.kinds.size || !Automaton(op.tables, row).walk(c, token)) {
      c = cursor(op.states, row);
    }
    std::memcpy(op.out + row * kGrammarState, &c, sizeof c);
  }
}

}  // namespace jaxir
