// The one XLA handler behind every CUDA kernel. A call carries the source of its kernel's entry point, which
// Python compiles on first use, and the size of its launch. The kernel's parameters are the call's buffers.
//
// The driver is opened at run time, so building this takes no CUDA toolkit. On a CPU it is the emulator.
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace jaxir {
namespace {

namespace ffi = xla::ffi;
using Handle = void*;  // of a stream, a context, a module or a function
using Grid = ffi::Span<const int32_t>;
// Python gives the path of the driver's library, and a kernel's image for a compute capability such as 90.
// Where it cannot, it returns false and gives the reason.
using Locate = bool (*)(const char** result);
using Compile = bool (*)(const char* source, int capability, const char** result);

constexpr int kCapabilityMajor = 75, kCapabilityMinor = 76;

// A function of the driver, which throws where that fails.
template <class... Operands>
class Call {
 public:
  Call(void* library, const char* name)
      : name_(name),
        function_(reinterpret_cast<int (*)(Operands...)>(dlsym(library, name))),
        explain_(reinterpret_cast<int (*)(int, const char**)>(dlsym(library, "cuGetErrorString"))) {
    if (!function_ || !explain_) throw std::runtime_error(name_ + " is not in the CUDA driver");
  }

  void operator()(Operands... operands) const {
    if (const int status = function_(operands...)) {
      const char* reason = nullptr;
      explain_(status, &reason);
      throw std::runtime_error(name_ + " failed: " + (reason ? reason : std::to_string(status)));
    }
  }

 private:
  std::string name_;
  int (*function_)(Operands...);
  int (*explain_)(int, const char**);
};

class Driver {
 public:
  Driver(void* library, Compile compile) : library_(library), compile_(compile) {}

  // Kernels are loaded for each context, and stay.
  Handle function(Handle stream, std::string_view source) {
    Handle context;
    stream_context_(stream, &context);
    const std::lock_guard lock(mutex_);
    auto& loaded = functions_[context];
    if (const auto found = loaded.find(source); found != loaded.end()) return found->second;
    return loaded[std::string(source)] = load(context, std::string(source));
  }

  void launch(Handle stream, Handle function, Grid grid, int threads, void** parameters) const {
    launch_(function, grid[0], grid[1], grid[2], threads, 1, 1, 0, stream, parameters, nullptr);
  }

 private:
  Handle load(Handle context, const std::string& source) const {
    set_context_(context);  // which is the one that XLA has made current, if any
    int device, major, minor;
    device_(&device);
    attribute_(&major, kCapabilityMajor, device);
    attribute_(&minor, kCapabilityMinor, device);
    const char* image = "the compiler was interrupted";
    if (!compile_(source.c_str(), 10 * major + minor, &image)) throw std::runtime_error(image);
    Handle module, function;
    load_module_(&module, image);
    find_function_(&function, module, "kernel");
    return function;
  }

  void* const library_;
  const Compile compile_;
  const Call<Handle, Handle*> stream_context_{library_, "cuStreamGetCtx"};
  const Call<Handle> set_context_{library_, "cuCtxSetCurrent"};
  const Call<int*> device_{library_, "cuCtxGetDevice"};
  const Call<int*, int, int> attribute_{library_, "cuDeviceGetAttribute"};
  const Call<Handle*, const void*> load_module_{library_, "cuModuleLoadData"};
  const Call<Handle*, Handle, const char*> find_function_{library_, "cuModuleGetFunction"};
  const Call<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle, void**, void**>
      launch_{library_, "cuLaunchKernel"};
  std::mutex mutex_;
  std::map<Handle, std::map<std::string, Handle, std::less<>>> functions_;
};

struct Platform {
  Locate locate;
  Compile compile;
  std::mutex mutex;
  Driver* opened = nullptr;

  template <class Work>
  ffi::Error with_driver(Work work) try {
    work(driver());
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }

  Driver& driver() {
    const std::lock_guard lock(mutex);
    if (opened) return *opened;
    const char* path = "the search for a driver was interrupted";
    if (!locate(&path)) throw std::runtime_error(path);
    void* library = dlopen(path, RTLD_NOW);
    if (!library) throw std::runtime_error(dlerror());
    return *(opened = new Driver(library, compile));
  }
} gpu, cpu;

ffi::Error launch(Platform& platform, Handle stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  std::string_view, std::string_view source, Grid grid, int32_t threads) {
  std::vector<void*> buffers, parameters;
  for (size_t i = 0; i < operands.size(); ++i) buffers.push_back(operands.get<ffi::AnyBuffer>(i)->untyped_data());
  for (size_t i = 0; i < results.size(); ++i) buffers.push_back((*results.get<ffi::AnyBuffer>(i))->untyped_data());
  for (void*& buffer : buffers) parameters.push_back(&buffer);
  return platform.with_driver([&](Driver& driver) {
    driver.launch(stream, driver.function(stream, source), grid, threads, parameters.data());
  });
}

template <class Binding>
auto with_call(Binding binding) {
  return std::move(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("name")  // for whoever reads the program
      .template Attr<std::string_view>("source")
      .template Attr<Grid>("grid")
      .template Attr<int32_t>("threads");
}

// XLA runs this stage before a program starts. Loading a module later, inside a graph's capture or while
// another device waits in a collective, could fail or hang.
ffi::Error initialize(Handle stream, ffi::RemainingArgs, ffi::RemainingRets, std::string_view,
                      std::string_view source, Grid, int32_t) {
  return gpu.with_driver([&](Driver& driver) { driver.function(stream, source); });
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxir_initialize, initialize,
                              with_call(ffi::Ffi::BindInitialize().Ctx<ffi::PlatformStream<Handle>>()));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxir_launch, [](Handle stream, auto... call) { return launch(gpu, stream, call...); },
    with_call(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<Handle>>()), {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxir_emulate, [](auto... call) { return launch(cpu, nullptr, call...); }, with_call(ffi::Ffi::Bind()));

extern "C" const char* jaxir_jaxlib_version() { return JAXLIB_VERSION; }

extern "C" void jaxir_connect(bool emulated, Locate locate, Compile compile) {
  Platform& platform = emulated ? cpu : gpu;
  platform.locate = locate;
  platform.compile = compile;
}

#pragma GCC visibility pop

}  // namespace jaxir
