// Checks every load and store. With -fsanitize=thread the compiler calls a hook before each, and
// these hooks take the place of the sanitizer's. A kernel may touch live device or pinned memory
// alone, and may be switched out at any access. The host may not touch device memory.
#include <map>

#include "runtime.h"

extern "C" [[gnu::visibility("hidden")]] char __ehdr_start, _end;  // of this library, by the linker

namespace emulator {
namespace {

struct Block {
  Range range;
  Space space;
};

std::map<uintptr_t, Block> blocks;  // by their ends

struct Recent {
  Range range;
  uint64_t frees;
} recent[4096];
uint64_t frees = 0;

const Block* block_at(const void* address, size_t bytes) {
  const auto found = blocks.upper_bound(reinterpret_cast<uintptr_t>(address));
  const bool inside = found != blocks.end() && found->second.range.holds(address, bytes);
  return inside ? &found->second : nullptr;
}

[[gnu::noinline]] void check_on_host(const void* address, size_t bytes, const void* code) {
  const std::lock_guard lock(device_lock);
  if (space_of(address, bytes) == Space::kDevice) fault(code, "the host touches device memory");
}

// Whether other threads can see the address.
inline bool check_in_kernel(const void* address, size_t bytes, const void* code) {
  const Range image{reinterpret_cast<uintptr_t>(&__ehdr_start), reinterpret_cast<uintptr_t>(&_end)};
  if (stacks.holds(address, bytes) || parameters.holds(address, bytes)) return false;
  Recent& entry = recent[reinterpret_cast<uintptr_t>(address) / 128 % 4096];
  if (entry.frees == frees && entry.range.holds(address, bytes)) return true;
  if (image.holds(address, bytes)) return false;
  const Block* block = block_at(address, bytes);
  if (!block) {
    fault(code, "illegal address: %zu bytes at %p are in no live device or pinned tensor", bytes,
          address);
    abandon_grid();
  }
  entry = {block->range, frees};
  return true;
}

inline void access(const void* address, size_t bytes, unsigned one_switch_in, const void* code) {
  if (mode == Mode::kKernel) {
    if (check_in_kernel(address, bytes, code) && random_below(one_switch_in) == 0) yield();
  } else if (mode == Mode::kHost) {
    check_on_host(address, bytes, code);
  }
}

}  // namespace

Space space_of(const void* address, size_t bytes) {
  const Block* block = block_at(address, bytes);
  return block ? block->space : Space::kPageable;
}

void require_device_memory(const void* address, size_t bytes) {
  if (bytes == 0 || space_of(address, bytes) != Space::kPageable) return;
  fault(nullptr, "illegal address: %zu bytes at %p are in no live device tensor", bytes, address);
  throw cudaErrorLaunchFailure;
}

void before_atomic(const void* address, size_t bytes) {
  const void* code = __builtin_return_address(0);
  if (!check_in_kernel(address, bytes, code) || reinterpret_cast<uintptr_t>(address) % bytes) {
    fault(code, "an atomic on a misaligned or local address");
    abandon_grid();
  }
  if (random_below(2) == 0) yield();
}

// A size of 0 frees the block.
EXPORTED void emulator_set_block(uintptr_t address, size_t bytes, bool pinned) {
  const std::lock_guard lock(device_lock);
  if (bytes > 0) {
    blocks[address + bytes] = {{address, address + bytes},
                               pinned ? Space::kPinned : Space::kDevice};
  } else if (block_at(reinterpret_cast<void*>(address), 1)) {
    blocks.erase(blocks.upper_bound(address));
    ++frees;
  }
}

#define HOOKS(suffix, bytes, ...)                            \
  void __tsan_read##suffix(void* address, ##__VA_ARGS__) {   \
    access(address, bytes, 32, __builtin_return_address(0)); \
  }                                                          \
  void __tsan_write##suffix(void* address, ##__VA_ARGS__) {  \
    access(address, bytes, 8, __builtin_return_address(0));  \
  }

extern "C" {
HOOKS(1, 1)
HOOKS(2, 2)
HOOKS(4, 4)
HOOKS(8, 8)
HOOKS(16, 16)
HOOKS(_range, bytes, size_t bytes)
void __tsan_init() {}
void __tsan_vptr_update(void*, void*) {}

void __ubsan_handle_type_mismatch_v1(void*, void* address) {
  if (mode != Mode::kKernel) return;
  fault(__builtin_return_address(0), "misaligned address %p", address);
  abandon_grid();
}
}

}  // namespace emulator
