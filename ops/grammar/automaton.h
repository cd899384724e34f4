// Runs the automaton of layout.py, for the kernels of both the CPU and the GPU. NVRTC has no standard headers.
#pragma once

namespace jaxir {

constexpr int kDepth = 96, kEnd = 256, kUnlimited = 1 << 30, kAnyKind = 127;
constexpr int kTarget = (1 << 20) - 1, kPush = 1 << 20, kPop = 1 << 21, kCount = 1 << 22, kVerbatim = 1 << 23;
constexpr int kHeadroomShift = 24, kKeysPerWord = 31, kRefuse = -1, kTurn = -2, kDepthTest = -1;

constexpr long long nearest(long long index, long long size) { return index < 0 ? 0 : index < size ? index : size - 1; }

// An array that an index out of range cannot leave.
template <class T>
struct Clamped {
  const T* data;
  long long size;
  T operator[](long long i) const { return data[nearest(i, size)]; }
};

// The leaves of Tables in walk.py, in order.
struct Tables {
  Clamped<unsigned char> data;
  Clamped<int> start, length, characters;
  Clamped<unsigned char> kinds, is_control, is_end;
  Clamped<int> order, group_first, group_second, group_kinds, group_longest, group_start, group_size;
  Clamped<int> pool, suspects, base;
};

// A row of the state.
struct Cursor {
  int node, characters, depth, stack[kDepth];
};

class Automaton {
  enum Column {
    kFrame = 257,
    kWords,
    kMark,
    kGuard,
    kCeiling,
    kKinds,
    kRunLength,
    kRoom,
    kSlack,
    kHeadroom,
    kSuspectsStart,
    kSuspectsSize,
    kReturn,
    kTestWord,
    kTestBits,
    kTestThen,
    kTestElse,
    kColumns
  };

 public:
  struct Move {
    int reader, bits;
    int popped;  // how much of the stack goes, if a rule had to end first
  };

  // What a node says of tokens without a walk. Its suspects need one all the same.
  struct Shortcut {
    int kinds, most, sure;
    unsigned char complete;
    long long suspects_start, suspects_size;

    unsigned char allows(unsigned char is_end, int token_kinds, int characters) const {
      return (is_end & complete) | (!is_end & !(token_kinds & ~kinds) & (characters <= most));
    }
    bool is_unsure(int token_kinds, int characters) const {
      return kinds != kAnyKind && (token_kinds & ~kinds || characters > sure);
    }
  };

  Automaton(const Tables& tables, long long row) : t_(tables), base_(tables.base[row]) {}

  int at(long long node, int column) const { return t_.pool[(base_ + node) * kColumns + column]; }

  Move find_move(const Cursor& c, int symbol) const {
    const int bits = at(c.node, symbol);
    if (!(bits & kPop)) return {c.node, bits, 0};
    const int reader = at(c.stack[nearest(c.depth - 1, kDepth)] + (bits & kTarget), kReturn);
    return {reader, at(reader, symbol), 1 + at(c.node, kWords)};
  }

  Shortcut shortcut(const Cursor& c) const {
    const int room = at(c.node, kRoom) - c.characters, run = at(c.node, kRunLength), slack = at(c.node, kSlack);
    const Move end = find_move(c, kEnd);
    return {c.depth < at(c.node, kHeadroom) ? at(c.node, kKinds) : 0,
            run < room ? run : room,
            slack > 0 ? room - slack : kUnlimited,
            c.depth - end.popped < end.bits >> kHeadroomShift,
            base_ + at(c.node, kSuspectsStart),
            at(c.node, kSuspectsSize)};
  }

  // Of a token that has bytes.
  bool allows(const Cursor& c, int token) const {
    if (!find_move(c, t_.data[t_.start[token]]).bits) return false;  // as for most, which then need no copy
    Cursor copy;
    copy.node = c.node, copy.characters = c.characters, copy.depth = c.depth;
    for (int i = 0, last = nearest(c.depth, kDepth); i <= last; ++i) copy.stack[i] = c.stack[i];
    return walk(copy, token);
  }

  // A token that is not legal, or out of range, changes nothing.
  Cursor after(const Cursor& c, int token) const {
    Cursor moved = c;
    return token >= 0 && token < t_.kinds.size && walk(moved, token) ? moved : c;
  }

 private:
  // Read a token, and say whether it was legal. If not, the cursor is left part of the way through.
  bool walk(Cursor& c, int token) const {
    const int needed = t_.is_control[token] ? kVerbatim : 0;
    for (long long i = t_.start[token], end = i + t_.length[token]; i < end; ++i) {
      const auto [reader, bits, popped] = find_move(c, t_.data[i]);
      c.node = bits & kTarget;
      c.depth -= popped;
      c.characters = (popped || bits & kPush ? 0 : c.characters) + bool(bits & kCount);
      if (c.depth >= bits >> kHeadroomShift || c.characters > at(c.node, kCeiling)) return false;
      if ((bits & needed) != needed) return false;
      if (bits & kPush) push(c, reader);
      const int verdict = run_guard(c);
      if (verdict == kRefuse) return false;
      if (verdict <= kTurn) c.node = kTurn - verdict;
    }
    return true;
  }

  void push(Cursor& c, int reader) const {
    const int mark = at(reader, kMark);
    if (mark >= 0) c.stack[nearest(c.depth - 2 - mark / kKeysPerWord, kDepth)] |= 1 << mark % kKeysPerWord;
    for (int words = at(reader, kWords); words > 0; --words) c.stack[nearest(c.depth++, kDepth)] = 0;
    c.stack[nearest(c.depth++, kDepth)] = at(reader, kFrame);
  }

  int run_guard(const Cursor& c) const {
    int row = at(c.node, kGuard);
    while (row > 0) {
      const int word = at(row, kTestWord), bits = at(row, kTestBits);
      const bool holds = word == kDepthTest ? c.depth < bits : (c.stack[nearest(c.depth - 2 - word, kDepth)] & bits) == bits;
      const int next = at(row, holds ? kTestThen : kTestElse);
      row = next < row ? next : kRefuse;  // a test leads only to earlier ones, so no table can hold a thread here
    }
    return row;
  }

  const Tables& t_;
  const long long base_;
};

}  // namespace jaxir
