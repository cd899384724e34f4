// A CUDA driver for a CPU. A module is a shared library, and its image is that library's path.
//
// Each thread of a block is a fibre, and a warp runs as far as it can before the next one starts. Blocks, warps
// and lanes take their turns now upwards and now downwards, so that a missing barrier changes the result.
#include <dlfcn.h>
#include <ucontext.h>

#include <cstring>
#include <mutex>
#include <vector>

#include "emulator.h"

Dim3 threadIdx, blockIdx, gridDim;

namespace {

constexpr int kWarp = 32, kMostThreads = 1024, kStackBytes = (256 << 10) + 192;  // which spreads them over the cache

enum Status { kSuccess, kNotLoaded, kBadSize, kDiverged };
enum class Wait { kStart, kExchange, kMultiply, kBarrier, kDone };
using Kernel = void (*)(void**);
using Place = void* [5];

struct Thread {
  Place place;
  Wait wait;
  unsigned word;
  float* sums;
  const unsigned *a, *b;
  bool made;
};

Thread threads[kMostThreads];
alignas(64) char stacks[kMostThreads][kStackBytes];
Place scheduler;
Kernel kernel;
void** parameters;
unsigned words[kWarp];
std::vector<unsigned char> block_memory;

// `swapcontext` would make a system call each time.
[[gnu::noinline, gnu::no_sanitize_address]] void jump(Place to) { __builtin_longjmp(to, 1); }

[[gnu::noinline, gnu::no_sanitize_address]] void transfer(Place from, Place to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void wait_for(Wait wait) {
  Thread& self = threads[threadIdx.x];
  self.wait = wait;
  transfer(self.place, scheduler);
}

void fibre() {
  for (;;) {
    kernel(parameters);
    wait_for(Wait::kDone);
  }
}

[[gnu::noinline, gnu::no_sanitize_address]] void start(int index) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[index];
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fibre, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void resume(int index) {
  threadIdx.x = index;
  if (threads[index].made) return transfer(scheduler, threads[index].place);
  threads[index].made = true;
  start(index);
}

// mma.m16n8k16, with its operands spread over the lanes as the PTX manual has them.
void multiply(const Thread* warp) {
  float a[16][16], b[16][8], product[16][8] = {};
  for (int lane = 0; lane < kWarp; ++lane) {
    const int group = lane / 4, column = lane % 4 * 2;
    const auto element = [](const unsigned* pairs, int i) { return __uint_as_float(pairs[i / 2] >> i % 2 * 16 << 16); };
    for (int i = 0; i < 8; ++i) a[group + i / 2 % 2 * 8][column + i % 2 + i / 4 * 8] = element(warp[lane].a, i);
    for (int i = 0; i < 4; ++i) b[column + i % 2 + i / 2 * 8][group] = element(warp[lane].b, i);
  }
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < 16; ++k) {
      for (int n = 0; n < 8; ++n) product[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int i = 0; i < 4; ++i) warp[lane].sums[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

int in_turn(long turn, long count, bool downwards) { return downwards ? count - 1 - turn : turn; }

// Up to a barrier or the end, which all its lanes must reach together. Gives kStart if they part.
Wait run_warp(int first, bool downwards) {
  for (const Thread* warp = threads + first;;) {
    for (int turn = 0; turn < kWarp; ++turn) resume(first + in_turn(turn, kWarp, downwards));
    for (int lane = 0; lane < kWarp; ++lane) {
      if (warp[lane].wait != warp->wait) return Wait::kStart;
      words[lane] = warp[lane].word;
    }
    if (warp->wait == Wait::kMultiply) multiply(warp);
    if (warp->wait >= Wait::kBarrier) return warp->wait;
  }
}

bool run_block(int warps, bool downwards) {
  block_memory = std::vector<unsigned char>();
  for (int waiting = warps; waiting;) {
    waiting = 0;
    for (int turn = 0; turn < warps; ++turn) {
      const Wait wait = run_warp(kWarp * in_turn(turn, warps, downwards), downwards);
      if (wait == Wait::kStart) return false;
      waiting += wait == Wait::kBarrier;
    }
    if (waiting % warps) return false;
  }
  return true;
}

}  // namespace

const unsigned* emulator::exchange(unsigned word) {
  threads[threadIdx.x].word = word;
  wait_for(Wait::kExchange);
  return words;
}

void emulator::multiply(float* sums, const unsigned* a, const unsigned* b) {
  Thread& self = threads[threadIdx.x];
  self.sums = sums, self.a = a, self.b = b;
  wait_for(Wait::kMultiply);
}

void emulator::barrier() { wait_for(Wait::kBarrier); }

void* emulator::shared_memory(unsigned bytes) {
  block_memory.resize(bytes, 0xff);
  return block_memory.data();
}

#pragma GCC visibility push(default)
extern "C" {

int cuStreamGetCtx(void*, void** context) { return *context = nullptr, kSuccess; }
int cuCtxSetCurrent(void*) { return kSuccess; }
int cuCtxGetDevice(int* device) { return *device = 0, kSuccess; }
int cuDeviceGetAttribute(int* value, int, int) { return *value = 0, kSuccess; }

int cuModuleLoadData(void** module, const char* path) {
  return (*module = dlopen(path, RTLD_NOW)) ? kSuccess : kNotLoaded;
}

int cuModuleGetFunction(void** function, void* module, const char*) {
  return (*function = dlsym(module, "emulated")) ? kSuccess : kNotLoaded;
}

int cuLaunchKernel(Kernel function, unsigned x, unsigned y, unsigned z, unsigned size, unsigned, unsigned, unsigned,
                   void*, void** given, void**) {
  if (!x || !y || !z || x >> 31 || y >> 16 || z >> 16 || !size || size % kWarp || size > kMostThreads) return kBadSize;
  static std::mutex mutex;
  static bool downwards;
  const std::lock_guard lock(mutex);
  kernel = function, parameters = given, gridDim = {x, y, z}, downwards = !downwards;
  for (long turn = 0, blocks = long(x) * y * z; turn < blocks; ++turn) {
    const unsigned block = in_turn(turn, blocks, downwards);
    blockIdx = {block % x, block / x % y, block / x / y};
    if (!run_block(size / kWarp, turn % 2)) {
      for (Thread& thread : threads) thread.made = false;
      return kDiverged;
    }
  }
  return kSuccess;
}

int cuGetErrorString(int status, const char** reason) {
  const char* reasons[] = {"no error", "the kernel's library does not load", "no GPU takes a launch of that size",
                           "some threads wait at a shuffle or a barrier that others never reach"};
  return *reason = reasons[status], kSuccess;
}
}
#pragma GCC visibility pop
