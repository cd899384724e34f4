// Finds the matrix that a block multiplies by, among the stacks of a call.
#pragma once

#include "formats.cuh"

// One part of a stack, and what the blocks from `first_block` on do with it.
struct Part {
  Fields fields;
  const float* scales;  // [members, choices], or null
  int format;         // which of the kernel's
  const int* places;  // [members, 2]: each member's part and index. Null where the stack has one part
  int number;         // of this one
  int outputs, first_block, blocks;
  const float* residual;
  float* out;
};

// The stacks of a call. Which part holds a member is data, so the kernel chooses, where XLA would ask the host.
template <int kParts, class... Formats>
struct Stacks {
  const int* member;
  int members, choices, columns;
  Part parts[kParts];

  // The one that a block works on.
  Part part(int block) const {
    Part chosen = parts[0];
#pragma unroll
    for (int i = 1; i < kParts; ++i) {
      const Part& each = parts[i];
      const bool holds = !each.places || each.places[2 * clamp(*member, members)] == each.number;
      if (holds && within(block - each.first_block, each.blocks)) chosen = each;
    }
    return chosen;
  }

  float scale(const Part& part, int choice) const {
    return part.scales ? part.scales[clamp(*member, members) * choices + clamp(choice, choices)] : 1;
  }

  // Calls `use(part, matrix)`.
  template <class Use>
  void open(int block, int choice, Use use) const {
    const Part chosen = part(block);
    const i64 index = chosen.places ? chosen.places[2 * clamp(*member, members) + 1] : clamp(*member, members);
    const i64 first_row = (index * choices + choice) * chosen.outputs;
    int format = 0;
    ((chosen.format == format++ ? use(chosen, Formats(chosen.fields, first_row, columns)) : void()), ...);
  }
};
