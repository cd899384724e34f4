// From XLA's buffers to the ops. The Python wrappers check the shapes while tracing; indices are data, so
// they are clamped or skipped here and in the ops.
#pragma once

#include <algorithm>
#include <vector>

#include "ops.h"
#include "xla/ffi/api/ffi.h"

namespace jaxir {
namespace {

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;
using Any = ffi::AnyBuffer;
template <class Buffer>
using Out = ffi::Result<Buffer>;

// `tiles` is a part of a stack: [members held, choices, tiles, blocks, bytes]. `codebook` is empty unless its
// format has one.
Matrices matrices(Any tiles, Any codebook, int32_t format, int64_t index) {
  const auto shape = tiles.dimensions();
  const int64_t tile_bytes = shape[3] * shape[4];
  return {Format(format), tiles.typed_data<uint8_t>() + index * shape[1] * shape[2] * tile_bytes, shape[1],
          tile_bytes, static_cast<const Codebook*>(codebook.untyped_data())};
}

// `parts` has the tiles and the code book of each. `place` says which holds the member, and where in that.
Matrices matrices(ffi::RemainingArgs parts, ffi::Span<const int32_t> formats, const int32_t* place) {
  return matrices(*parts.get<Any>(2 * place[0]), *parts.get<Any>(2 * place[0] + 1), formats[place[0]], place[1]);
}

// One member's row of [members, choices], or null for an empty array.
const float* scales(Floats all, int64_t member) {
  return all.element_count() ? all.typed_data() + member * all.dimensions()[1] : nullptr;
}

// Those of Factors in low_rank.py, or empty arrays.
Factors factors(Any a, Any b, int64_t member) {
  if (!a.element_count()) return {};
  const auto shape = a.dimensions();
  const auto start = [&](Any all) {
    return static_cast<const uint8_t*>(all.untyped_data()) +
           all.size_bytes() / shape[0] / shape[1] * std::min(member, shape[1] - 1);
  };
  return {start(a), start(b), shape[0], shape[1] * shape[2], shape[3], a.element_type() == ffi::U16};
}

// There is one result for each stack, and `places` is [stacks, members, 2]. After the parts come those of a
// gain, its epsilon, a gate's other factor, a residual and the stacks' scales (empty for one that has none)
// that `fused` has a bit for. If there is more, it is each row's adapter, then the two factors for each stack.
ffi::Error linear(Floats x, Ints choice, Ints member, ffi::RemainingArgs parts, ffi::RemainingRets results,
                  ffi::Span<const int32_t> formats, ffi::Span<const int32_t> places, bool int8,
                  int32_t fused) {
  const float* extras[4] = {};
  size_t next = 2 * formats.size();
  for (size_t bit = 0; bit < 4; ++bit) {
    if (fused >> bit & 1) extras[bit] = parts.get<Floats>(next++)->typed_data();
  }
  const auto [gain, eps, up, residual] = extras;
  const size_t first_scales = next;
  const bool scaled = fused >> 4 & 1;
  next += scaled * results.size();
  const int32_t* adapter = next < parts.size() ? parts.get<Ints>(next++)->typed_data() : nullptr;
  const int64_t members = places.size() / results.size() / 2;
  const int64_t chosen = std::clamp<int64_t>(*member.typed_data(), 0, members - 1);
  std::vector<Projection> projections(results.size());
  int64_t choices = 0;
  for (size_t p = 0; p < results.size(); ++p, next += 2) {
    const Matrices m = matrices(parts, formats, &places[(p * members + chosen) * 2]);
    const Floats out = **results.get<Floats>(p);
    choices = m.choices;
    projections[p] = {m, scaled ? scales(*parts.get<Floats>(first_scales + p), chosen) : nullptr,
                      out.dimensions()[1], out.typed_data(), p == 0 ? residual : nullptr,
                      adapter ? factors(*parts.get<Any>(next), *parts.get<Any>(next + 1), chosen) : Factors{}};
  }
  run(Linear{x.typed_data(), choice.typed_data(), x.dimensions()[0], x.dimensions()[1], choices, int8,
             projections.data(), int64_t(projections.size()), gain, eps, up, adapter});
  return ffi::Error::Success();
}

// As `linear`, for one stack, without its scales.
ffi::Error transposed(Floats y, Ints choice, Ints member, ffi::RemainingArgs parts, Out<Floats> out,
                      ffi::Span<const int32_t> formats, ffi::Span<const int32_t> places) {
  const int64_t chosen = std::clamp<int64_t>(*member.typed_data(), 0, places.size() / 2 - 1);
  run(Transposed{y.typed_data(), choice.typed_data(), y.dimensions()[0], y.dimensions()[1], out->dimensions()[1],
                 matrices(parts, formats, &places[chosen * 2]), out->typed_data()});
  return ffi::Error::Success();
}

// `filters` is a part, as in `linear`. A residual, if there is one, aliases the result.
ffi::Error conv2d(Floats x, Ints size, Any filters, Any codebook, Ints member, Floats bias,
                  ffi::RemainingArgs residual, Out<Floats> out, int32_t format, int32_t side, int32_t stride,
                  bool relu, bool int8) {
  const int64_t chosen = std::clamp<int64_t>(*member.typed_data(), 0, filters.dimensions()[0] - 1);
  const int64_t width = std::max(size.typed_data()[1], 1);
  const int64_t height = std::clamp<int64_t>(size.typed_data()[0], 0, x.dimensions()[0] / width);
  run(Conv2d{x.typed_data(), height, width, x.dimensions()[1], side, stride,
             matrices(filters, codebook, format, chosen), bias.typed_data(), relu, int8, !residual.empty(),
             out->dimensions()[0], out->dimensions()[1], out->typed_data()});
  return ffi::Error::Success();
}

ffi::Error norm(Floats x, Floats eps, Floats gain, ffi::RemainingArgs bias, Out<Floats> out) {
  const int64_t width = gain.element_count();
  run(Norm{x.typed_data(), gain.typed_data(), bias.empty() ? nullptr : bias.get<Floats>(0)->typed_data(),
           *eps.typed_data(), int64_t(x.element_count()) / width, width, out->typed_data()});
  return ffi::Error::Success();
}

ffi::Error rope(Floats q, Floats k, Ints positions, Floats frequencies, Floats magnitude, Out<Floats> q_out,
                Out<Floats> k_out, bool interleaved) {
  const auto shape = q.dimensions();
  run(Rope{{q.typed_data(), k.typed_data()},
           {q_out->typed_data(), k_out->typed_data()},
           {shape[1], k.dimensions()[1]},
           positions.typed_data(),
           frequencies.typed_data(),
           frequencies.dimensions()[0] > 1,
           interleaved,
           *magnitude.typed_data(),
           shape[0],
           shape[2],
           frequencies.dimensions()[1]});
  return ffi::Error::Success();
}

Plane plane(Any codes, Any scales, int64_t layer, int64_t width) {
  const int64_t layers = codes.dimensions()[0];
  layer = std::clamp<int64_t>(layer, 0, layers - 1);
  return {static_cast<uint8_t*>(codes.untyped_data()) + codes.size_bytes() / layers * layer,
          static_cast<uint16_t*>(scales.untyped_data()) + scales.element_count() / layers * layer, width};
}

// Results after the first alias the pool's four arrays. Without them, no row is stored.
ffi::Error attention(Floats q, Floats k, Floats v, Ints cells, Ints table, Ints layer, Floats numbers,
                     Floats sink_logits, Ints chunks, Any keys, Any key_scales, Any values, Any value_scales,
                     Out<Floats> out, ffi::RemainingRets stored, int32_t format, int32_t chunk) {
  const int64_t rows = q.dimensions()[0], per_code = CacheFormat(format) == CacheFormat::Q4 ? 2 : 1;
  const int32_t* c = cells.typed_data();
  run(Attention{q.typed_data(),
                stored.empty() ? nullptr : k.typed_data(),
                v.typed_data(),
                c,
                c + rows,
                c + 2 * rows,
                c + 3 * rows,
                c + 4 * rows,
                table.typed_data(),
                CacheFormat(format),
                plane(keys, key_scales, *layer.typed_data(), keys.dimensions()[3] * per_code),
                plane(values, value_scales, *layer.typed_data(), values.dimensions()[4] * per_code),
                rows,
                q.dimensions()[1],
                k.dimensions()[1],
                k.dimensions()[2],
                v.dimensions()[2],
                table.dimensions()[0],
                table.dimensions()[1],
                keys.dimensions()[1],
                numbers.typed_data()[0],
                numbers.typed_data()[1],
                sink_logits.element_count() ? sink_logits.typed_data() : nullptr,
                chunks.element_count() && chunk > 0 ? chunks.typed_data() : nullptr,
                chunks.dimensions().back(),
                chunk,
                out->typed_data()});
  return ffi::Error::Success();
}

ffi::Error attention_gradient(Floats q, Floats k, Floats v, Floats slopes, Ints cells, Floats numbers,
                              Floats sink_logits, Out<Floats> by_q, Out<Floats> by_k, Out<Floats> by_v) {
  const auto shape = q.dimensions();
  const int32_t* c = cells.typed_data();
  const int64_t rows = shape[0] * shape[1];
  run(AttentionGradient{q.typed_data(), k.typed_data(), v.typed_data(), slopes.typed_data(), c, c + rows,
                        c + 2 * rows, shape[0], shape[1], shape[2], k.dimensions()[2], shape[3], v.dimensions()[3],
                        numbers.typed_data()[0], numbers.typed_data()[1],
                        sink_logits.element_count() ? sink_logits.typed_data() : nullptr, by_q->typed_data(),
                        by_k->typed_data(), by_v->typed_data()});
  return ffi::Error::Success();
}

// A second result, if there is one, aliases `states`.
Fold fold(Floats states, Ints layer, Ints sequence, Out<Floats> out, ffi::RemainingRets after) {
  const auto shape = states.dimensions();
  return {states.typed_data(),
          after.empty() ? nullptr : (*after.get<Floats>(0))->typed_data(),
          sequence.typed_data(),
          std::clamp<int64_t>(*layer.typed_data(), 0, shape[1] - 1),
          sequence.dimensions()[0],
          shape[0],
          shape[1],
          out->typed_data()};
}

ffi::Error convolution(Floats states, Ints layer, Ints sequence, Floats x, Floats weight, Out<Floats> out,
                       ffi::RemainingRets after) {
  run(Convolution{fold(states, layer, sequence, out, after), x.typed_data(), weight.typed_data(),
                  states.dimensions()[2], states.dimensions()[3]});
  return ffi::Error::Success();
}

// `terms` are those of Terms in delta_rule.py, with or without `probe` and `erase`.
ffi::Error delta_rule(Floats states, Ints layer, Ints sequence, ffi::RemainingArgs terms, Out<Floats> out,
                      ffi::RemainingRets after) {
  const auto term = [&](int index) {
    const Floats array = *terms.get<Floats>(index);
    return Term{array.typed_data(), array.dimensions()[1], array.dimensions()[2]};
  };
  const bool erases = terms.size() == 6;
  const Term value = term(0), key = term(terms.size() - 2), query = term(terms.size() - 1);
  run(DeltaRule{fold(states, layer, sequence, out, after), value, term(1), erases ? term(2) : Term{},
                erases ? term(3) : Term{}, key, query, value.heads, key.width, value.width});
  return ffi::Error::Success();
}

// Hands out consecutive operands, as the members of an aggregate are initialised.
struct Operands {
  ffi::RemainingArgs args;
  size_t next = 0;

  template <class T>
  operator Clamped<T>() {
    const Any array = *args.get<Any>(next++);
    return {static_cast<const T*>(array.untyped_data()), int64_t(array.size_bytes() / sizeof(T))};
  }
};

Tables tables(ffi::RemainingArgs leaves) {
  Operands o{leaves};
  return {o, o, o, o, o, o, o, o, o, o, o, o, o, o, o, o, o};
}

Cursor* cursors(Ints states) { return static_cast<Cursor*>(states.untyped_data()); }

ffi::Error mask(Ints states, ffi::RemainingArgs leaves, Out<Any> allowed) {
  run(Mask{tables(leaves), cursors(states), states.dimensions()[0],
           static_cast<uint8_t*>(allowed->untyped_data())});
  return ffi::Error::Success();
}

ffi::Error advance(Ints states, Ints tokens, ffi::RemainingArgs leaves, Out<Ints> out) {
  run(Advance{tables(leaves), cursors(states), tokens.typed_data(), states.dimensions()[0], cursors(*out)});
  return ffi::Error::Success();
}

}  // namespace
}  // namespace jaxir
