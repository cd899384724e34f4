// What the library exports: the XLA handlers, and the three functions that Python calls directly.
#include "handlers.h"

namespace jaxir {

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxir_linear, linear,
                              ffi::Ffi::Bind()
                                  .Arg<Floats>()
                                  .Arg<Ints>()
                                  .Arg<Ints>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<ffi::Span<const int32_t>>("formats")
                                  .Attr<ffi::Span<const int32_t>>("places")
                                  .Attr<bool>("int8")
                                  .Attr<int32_t>("fused"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxir_transposed, transposed,
                              ffi::Ffi::Bind()
                                  .Arg<Floats>()
                                  .Arg<Ints>()
                                  .Arg<Ints>()
                                  .RemainingArgs()
                                  .Ret<Floats>()
                                  .Attr<ffi::Span<const int32_t>>("formats")
                                  .Attr<ffi::Span<const int32_t>>("places"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxir_conv2d, conv2d,
                              ffi::Ffi::Bind()
                                  .Arg<Floats>()
                                  .Arg<Ints>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Ints>()
                                  .Arg<Floats>()
                                  .RemainingArgs()
                                  .Ret<Floats>()
                                  .Attr<int32_t>("format")
                                  .Attr<int32_t>("side")
                                  .Attr<int32_t>("stride")
                                  .Attr<bool>("relu")
                                  .Attr<bool>("int8"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxir_norm, norm,
    ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Arg<Floats>().RemainingArgs().Ret<Floats>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxir_rope, rope,
                              ffi::Ffi::Bind()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Ints>()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Ret<Floats>()
                                  .Ret<Floats>()
                                  .Attr<bool>("interleaved"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxir_attention, attention,
                              ffi::Ffi::Bind()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Ints>()
                                  .Arg<Ints>()
                                  .Arg<Ints>()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Ints>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Arg<Any>()
                                  .Ret<Floats>()
                                  .RemainingRets()
                                  .Attr<int32_t>("format")
                                  .Attr<int32_t>("chunk"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxir_attention_gradient, attention_gradient,
                              ffi::Ffi::Bind()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Ints>()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Ret<Floats>()
                                  .Ret<Floats>()
                                  .Ret<Floats>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxir_convolution, convolution,
                              ffi::Ffi::Bind()
                                  .Arg<Floats>()
                                  .Arg<Ints>()
                                  .Arg<Ints>()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Ret<Floats>()
                                  .RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxir_delta_rule, delta_rule,
    ffi::Ffi::Bind().Arg<Floats>().Arg<Ints>().Arg<Ints>().RemainingArgs().Ret<Floats>().RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxir_mask, mask, ffi::Ffi::Bind().Arg<Ints>().RemainingArgs().Ret<Any>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxir_advance, advance,
                              ffi::Ffi::Bind().Arg<Ints>().Arg<Ints>().RemainingArgs().Ret<Ints>());

extern "C" const char* jaxir_jaxlib_version() { return JAXLIB_VERSION; }
extern "C" const char* jaxir_instruction_set(int index) { return instruction_set(index); }
extern "C" void jaxir_configure(int index, int threads) { configure(index, threads); }

#pragma GCC visibility pop

}  // namespace jaxir
