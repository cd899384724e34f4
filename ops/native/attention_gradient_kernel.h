// The inner loops of attention's gradient.
#pragma once

#include "arithmetic.h"

namespace jaxir {
namespace {

void multiply_floats(const Product& p) {
  for (int64_t column = 0; column < p.columns; column += kBand) {
    for (int64_t row = 0; row < p.rows; row += kGroupRows) {
      multiply_group(p.x + row * p.row_step, p.row_step, p.depth_step, p.y + column, p.y_stride, p.depth,
                     p.out + row * p.out_stride + column, p.out_stride);
    }
  }
}

void softmax_gradient(const SoftmaxRow& row) {
  Ints lanes;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  const auto score = [&](int64_t at) {
    const Ints key = lanes + int32_t(at);
    const Ints seen = (key <= row.own) & ((key < row.prefix) | (key >= row.first));
    return seen ? load<Floats>(row.scores + at) : splat(-kInfinity);
  };

  Floats peaks = splat(row.sink_logit ? *row.sink_logit : -__FLT_MAX__);
  for (int64_t at = row.start; at < row.end; at += kLanes) {
    if (row.softcap > 0) store(row.scores + at, row.softcap * tanh(load<Floats>(row.scores + at) / row.softcap));
    peaks = maximum(score(at), peaks);
  }
  const float peak = largest(peaks);

  Floats sums = {}, means = {};
  for (int64_t at = row.start; at < row.end; at += kLanes) {
    const Floats odds = exp_negative(score(at) - peak);
    sums += odds;
    means = fma(odds, load<Floats>(row.slopes + at), means);
    if (!(row.softcap > 0)) store(row.scores + at, odds);  // a cap's slope still needs the score
  }
  const float sum = total(sums) + (row.sink_logit ? exp_negative(splat(*row.sink_logit - peak))[0] : 0);
  const float inverse = sum == 0 ? 0 : 1 / sum, mean = total(means) * inverse;

  for (int64_t at = row.start; at < row.end; at += kLanes) {
    const Floats stored = load<Floats>(row.scores + at);
    const Floats weights = (row.softcap > 0 ? exp_negative(score(at) - peak) : stored) * inverse;
    Floats slopes = weights * (load<Floats>(row.slopes + at) - mean);
    if (row.softcap > 0) slopes *= 1 - stored * stored / (row.softcap * row.softcap);
    store(row.scores + at, weights);
    store(row.slopes + at, slopes);
  }
}

}  // namespace
}  // namespace jaxir
