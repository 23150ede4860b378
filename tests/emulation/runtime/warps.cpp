// Runs a grid. Lanes are scheduled one by one, at random: no two are ever in lockstep.
#include <cstdlib>
#include <vector>

#include "runtime.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emulator {

Range parameters;

namespace {

constexpr int kResidentWarps = 6;

struct Warp;

struct Lane {
  Warp* warp;
  unsigned thread, bit;
  Fiber* fiber;  // null until it starts
  // Of the primitive that it is in.
  const void* code;
  Primitive primitive;
  unsigned mask;
  int source;
  uint64_t value, result;
};

struct Warp {
  unsigned block, live, waiting, converging;
  Lane lanes[32];
};

Warp warps[kResidentWarps];
Lane *ready[kResidentWarps * 32], *current;
unsigned num_ready;
std::vector<uint64_t> unstarted;  // the block, then the first thread
std::vector<Fiber*> idle;
Closure body;
bool abandoned;

template <class Visit>
void each_lane(Warp& warp, unsigned mask, Visit visit) {
  for (; mask; mask &= mask - 1) visit(warp.lanes[__builtin_ctz(mask)]);
}

void admit(Warp& warp) {
  warp.live = warp.waiting = warp.converging = 0;
  if (unstarted.empty()) return;
  std::swap(unstarted[random_below(unstarted.size())], unstarted.back());
  const unsigned first = unstarted.back();
  warp.block = unstarted.back() >> 32;
  unstarted.pop_back();
  for (unsigned i = 0; i < 32 && first + i < blockDim.x; ++i) {
    Lane& lane = warp.lanes[i];
    lane.warp = &warp, lane.thread = first + i, lane.bit = 1U << i, lane.fiber = nullptr;
    warp.live |= lane.bit;
    ready[num_ready++] = &lane;
  }
}

void work();

// Hands over to a ready lane, or to the host. `free` says that this fiber's own lane has ended.
void schedule(Fiber* self, bool free) {
  Fiber* next = nullptr;
  if (num_ready > 0) {
    Lane*& chosen = ready[random_below(num_ready)];
    current = chosen;
    chosen = ready[--num_ready];
    threadIdx.x = current->thread, blockIdx.x = current->warp->block;
    if (!current->fiber && free) {
      current->fiber = self;
    } else if (!current->fiber) {
      if (idle.empty()) idle.push_back(new_fiber(work));
      current->fiber = idle.back();
      idle.pop_back();
    }
    next = current->fiber;
  }
  if (next == self) return;
  if (free) idle.push_back(self);
  switch_fibers(self, next);
}

uint64_t result_for(const Lane& lane, unsigned group) {
  Warp& warp = *lane.warp;
  uint64_t result = 0;
  switch (lane.primitive) {
    case Primitive::kSync:
      break;
    case Primitive::kShuffle:
      if (group >> lane.source & 1) return warp.lanes[lane.source].value;
      fault(lane.code, "a shuffle reads lane %d, which has exited or is not in the mask %08x",
            lane.source, lane.mask);
      abandon_grid();
    case Primitive::kMatch:
      each_lane(warp, group, [&](Lane& o) { result |= o.value == lane.value ? o.bit : 0; });
      break;
    case Primitive::kMax:
      result = lane.value;
      each_lane(warp, group, [&](Lane& other) {
        if (int64_t(other.value) > int64_t(result)) result = other.value;
      });
  }
  return result;
}

// Lanes that have exited are not waited for. One that waits under another mask may still come.
void release_if_complete(Lane& lane) {
  Warp& warp = *lane.warp;
  const unsigned group = lane.mask & warp.live;
  bool complete = (group & ~warp.waiting) == 0;
  if (!complete) return;
  each_lane(warp, group, [&](Lane& other) {
    complete &= other.mask == lane.mask && other.primitive == lane.primitive;
  });
  if (!complete) return;
  each_lane(warp, group, [&](Lane& other) {
    other.result = result_for(other, group);
    ready[num_ready++] = &other;
  });
  warp.waiting &= ~group;
}

void work() {
  for (;;) {
    body.call(body.captures);
    Warp& warp = *current->warp;
    Fiber* self = current->fiber;
    warp.live &= ~current->bit;
    each_lane(warp, warp.waiting, [&](Lane& lane) {
      if (lane.mask & current->bit) release_if_complete(lane);
    });
    if (warp.live == 0) admit(warp);
    schedule(self, true);
  }
}

}  // namespace

void run_grid(dim3 grid, dim3 block, Closure thread) {
  gridDim = grid, blockDim = block, body = thread, num_ready = 0, abandoned = false;
  parameters.begin = reinterpret_cast<uintptr_t>(thread.captures);
  parameters.end = parameters.begin + thread.bytes;
  unstarted.clear();
  for (uint64_t b = 0; b < grid.x; ++b) {
    for (unsigned first = 0; first < block.x; first += 32) unstarted.push_back(b << 32 | first);
  }
  for (Warp& warp : warps) admit(warp);
  schedule(nullptr, false);
  for (Warp& warp : warps) {
    if (abandoned || !warp.waiting) continue;
    const Lane& lane = warp.lanes[__builtin_ctz(warp.waiting)];
    fault(lane.code, "deadlock: thread %u of block %u waits for lanes %08x, which never all come",
          lane.thread, warp.block, lane.mask);
    abandoned = true;
  }
  if (abandoned) idle.clear(), forget_fibers();
}

void abandon_grid() {
  abandoned = true;
  switch_fibers(current->fiber, nullptr);
  abort();
}

void yield() {
  ready[num_ready++] = current;
  schedule(current->fiber, false);
}

uint64_t meet(Primitive primitive, unsigned mask, uint64_t value, int source) {
  Lane& lane = *current;
  lane.code = __builtin_return_address(0);
  if (!(mask & lane.bit)) {
    fault(lane.code, "thread %u is not in its own mask %08x", lane.thread, mask);
    abandon_grid();
  }
  lane.primitive = primitive, lane.mask = mask, lane.value = value, lane.source = source;
  lane.warp->waiting |= lane.bit;
  release_if_complete(lane);
  schedule(lane.fiber, false);
  return lane.result;
}

// CUDA promises no convergence, so these are the lanes that happen to be at this call together.
unsigned converged_lanes() {
  Lane& lane = *current;
  Warp& warp = *lane.warp;
  lane.code = __builtin_return_address(0);
  warp.converging |= lane.bit;
  yield();
  if (warp.converging & lane.bit) {
    unsigned group = 0;
    each_lane(warp, warp.converging, [&](Lane& o) { group |= o.code == lane.code ? o.bit : 0; });
    each_lane(warp, group, [&](Lane& other) { other.result = group; });
    warp.converging &= ~group;
  }
  return lane.result;
}

}  // namespace emulator
