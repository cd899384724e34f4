// Token masks, by the automaton that the CPU's kernels run too.
#pragma once

#include "../../grammar/automaton.h"
#include "common.cuh"

// A thread takes a token, and walks it unless its kinds settle it. The grid is (stretches of the vocabulary, rows).
template <int kThreads>
struct Mask {
  jaxir::Tables tables;
  const int* states;
  u8* allowed;  // [rows, vocab]

  void run() const {
    const int vocab = tables.kinds.size, first = blockIdx.x * kThreads, token = first + threadIdx.x;
    const jaxir::Automaton automaton(tables, blockIdx.y);
    const jaxir::Cursor& cursor = reinterpret_cast<const jaxir::Cursor*>(states)[blockIdx.y];
    const jaxir::Automaton::Shortcut shortcut = automaton.shortcut(cursor);
    u8* mine = allowed + i64(blockIdx.y) * vocab;
    if (token < vocab) {
      const int kinds = tables.kinds[token], characters = tables.characters[token];
      const bool walks = tables.length[token] && shortcut.is_unsure(kinds, characters);
      mine[token] = walks ? automaton.allows(cursor, token) : shortcut.allows(tables.is_end[token], kinds, characters);
    }
    __syncthreads();
    for (int i = threadIdx.x; i < shortcut.suspects_size; i += kThreads) {
      const int suspect = clamp(tables.suspects[shortcut.suspects_start + i], vocab);
      if (within(suspect - first, kThreads)) mine[suspect] = automaton.allows(cursor, suspect);
    }
  }
};

// A thread takes a row.
template <int kThreads>
struct Advance {
  jaxir::Tables tables;
  const int *states, *tokens;
  int rows;
  int* out;

  void run() const {
    const int row = blockIdx.x * kThreads + threadIdx.x;
    if (row >= rows) return;
    reinterpret_cast<jaxir::Cursor*>(out)[row] =
        jaxir::Automaton(tables, row).after(reinterpret_cast<const jaxir::Cursor*>(states)[row], tokens[row]);
  }
};
