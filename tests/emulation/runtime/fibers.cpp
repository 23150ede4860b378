// Stacks for the threads of a kernel. `swapcontext` makes a system call, so it only starts them.
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdlib>

#include "runtime.h"

// Present only when AddressSanitizer is loaded.
extern "C" {
[[gnu::weak, gnu::visibility("default")]] void __sanitizer_start_switch_fiber(void**, const void*,
                                                                              size_t);
[[gnu::weak, gnu::visibility("default")]] void __sanitizer_finish_switch_fiber(void*, const void**,
                                                                               size_t*);
[[gnu::weak, gnu::visibility("default")]] void __asan_unpoison_memory_region(const void*, size_t);
}

namespace emulator {

struct Fiber {
  void* place[5];  // of __builtin_setjmp, which no sanitizer or hardened libc intercepts
  void (*entry)();
  const void* stack;
  size_t stack_bytes;
};

Range stacks;

namespace {

constexpr int kMostFibers = 512;
constexpr size_t kStackBytes = 256 << 10;

Fiber fibers[kMostFibers], host, *running, *previous;
int used = 0;

void arrive() {
  if (__sanitizer_finish_switch_fiber) {
    __sanitizer_finish_switch_fiber(nullptr, &previous->stack, &previous->stack_bytes);
  }
}

void start() {
  arrive();
  const auto entry = running->entry;
  running->entry = nullptr;
  entry();
}

[[gnu::noinline]] void enter(Fiber* fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = const_cast<void*>(fiber->stack);
  context.uc_stack.ss_size = fiber->stack_bytes;
  context.uc_link = nullptr;
  makecontext(&context, start, 0);
  setcontext(&context);
}

[[gnu::noinline]] void jump(Fiber* fiber) {
  if (__sanitizer_start_switch_fiber) {
    void* unused;
    __sanitizer_start_switch_fiber(&unused, fiber->stack, fiber->stack_bytes);
  }
  if (fiber->entry) enter(fiber);
  __builtin_longjmp(fiber->place, 1);
}

}  // namespace

Fiber* new_fiber(void (*entry)()) {
  if (stacks.begin == 0) {
    void* memory = mmap(nullptr, kMostFibers * kStackBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) abort();
    madvise(memory, kMostFibers * kStackBytes, MADV_NOHUGEPAGE);
    stacks.begin = reinterpret_cast<uintptr_t>(memory);
    stacks.end = stacks.begin + kMostFibers * kStackBytes;
  }
  if (used == kMostFibers) abort();
  Fiber& fiber = fibers[used];
  fiber.entry = entry;
  fiber.stack = reinterpret_cast<void*>(stacks.begin + used * kStackBytes);
  // Staggered, or the tops of all stacks would share a few sets of the cache.
  fiber.stack_bytes = kStackBytes - used++ * 320;
  if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(fiber.stack, fiber.stack_bytes);
  return &fiber;
}

void switch_fibers(Fiber* from, Fiber* to) {
  previous = from ? from : &host;
  running = to ? to : &host;
  if (__builtin_setjmp(previous->place) == 0) jump(running);
  arrive();
}

void forget_fibers() { used = 0; }

}  // namespace emulator
