// The delta rule: shares out the heads of all sequences.
#include <algorithm>

#include "kernels.h"
#include "threads.h"

namespace jaxir {

void run(const DeltaRule& op) {
  const auto fold = kernels().delta_rule;
  const int64_t size = op.key_dim * op.value_dim, width = op.heads * op.value_dim;
  for (int64_t row = 0; row < op.rows; ++row) {
    if (op.sequence[row] < 0 || op.sequence[row] >= op.batch) std::fill_n(op.out + row * width, width, 0.f);
  }
  parallel_for(op.batch * op.heads, op.rows * op.heads * size > 32768, [&](int64_t task) {
    thread_local Scratch scratch;
    const int64_t sequence = task / op.heads, head = task % op.heads;
    const int64_t start = ((sequence * op.layers + op.layer) * op.heads + head) * size;
    fold(op, {sequence, head, op.before + start, op.after ? op.after + start : scratch.take<float>(size)});
  });
}

}  // namespace jaxir
