// Chooses the instruction set at run time.
#include <atomic>
#include <vector>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "kernels.h"
#include "threads.h"

namespace jaxir {
namespace {

std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw")) {
    if (__builtin_cpu_supports("avx512vnni")) found.push_back(&avx512);
    found.push_back(&avx512bw);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&avx2);
#elif defined(__aarch64__)
#if defined(__linux__)
#if defined(HAS_I8MM) && defined(HWCAP2_I8MM)
  if (getauxval(AT_HWCAP2) & HWCAP2_I8MM) found.push_back(&neon_i8mm);
#endif
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neon_dot);
#elif defined(__ARM_FEATURE_DOTPROD)
  found.push_back(&neon_dot);
#endif
  found.push_back(&neon);
#endif
  found.push_back(&portable);
  return found;
}

const std::vector<const Kernels*>& supported() {
  static const auto found = detect();
  return found;
}

std::atomic<const Kernels*> chosen{&portable};

}  // namespace

#if defined(__x86_64__)
const bool is_intel = (__builtin_cpu_init(), __builtin_cpu_is("intel"));
#else
const bool is_intel = false;
#endif

const Kernels& kernels() { return *chosen.load(std::memory_order_relaxed); }

const char* instruction_set(int index) {
  return size_t(index) < supported().size() ? supported()[index]->name : nullptr;
}

void configure(int index, int threads) {
  chosen = supported().at(index);
  set_threads(threads);
}

}  // namespace jaxir
