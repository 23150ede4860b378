// Threads race for an entry of the map by its `slot` and `epoch`, which form one 64-bit word. No
// key is reserved, and none is written during the race: a new entry names the position of a key in
// the list instead. The lowest position wins, and a scan over the winners numbers the slots.
#include <cstddef>

#include "cuda/kernels.h"
#include "cuda/launch.h"
#include "cuda/primitives.h"
#include "cuda/slots.h"

namespace dynemb::cuda {
namespace {

static_assert(offsetof(SlotEntry, slot) == 8 && offsetof(SlotEntry, epoch) == 12);

__device__ Count* word_of(SlotEntry& entry) { return reinterpret_cast<Count*>(&entry.slot); }

__device__ Count word_for(const WorkingSet& set, int32_t slot) {
  return Count{set.epoch} << 32 | static_cast<uint32_t>(slot);
}

// Between a position and the negative slot that stands for it. Lower positions give higher words.
__device__ int32_t flip(int64_t value) { return static_cast<int32_t>(kPadding - 1 - value); }

// Takes the entry if it is free. Returns its word either way.
__device__ Count try_to_take(const WorkingSet& set, SlotEntry& entry, Count mine) {
  const Count seen = *static_cast<volatile Count*>(word_of(entry));
  if (seen >> 32 == set.epoch) return seen;
  const Count old = atomicCAS(word_of(entry), seen, mine);
  return old == seen ? mine : old;
}

// Finds or makes the entry of keys[i], and returns its place in the map.
__device__ uint32_t enter(const WorkingSet& set, const int64_t* keys, int64_t i) {
  const int64_t key = keys[i];
  const Count mine = word_for(set, flip(i));
  for (uint64_t position = hash(key);; ++position) {
    const uint32_t place = static_cast<uint32_t>(position & (set.num_entries - 1));
    SlotEntry& entry = set.entries[place];
    const Count word = try_to_take(set, entry, mine);
    const int32_t slot = static_cast<int32_t>(word);
    if ((slot >= 0 ? entry.key : keys[flip(slot)]) != key) continue;
    if (slot < 0 && word < mine) atomicMax(word_of(entry), mine);
    return place;
  }
}

}  // namespace

const uint32_t* assign_slots(const std::vector<KeyRun>& runs, const int64_t* keys, int32_t* slots,
                             const Context& on) {
  const int64_t n = runs.empty() ? 0 : runs.back().end;
  if (n == 0) return nullptr;
  uint32_t* firsts = allocate_flags(n, on);
  uint32_t* places = on.allocate<uint32_t>(n);
  Batch<KeyRun> batch(on);
  for (const KeyRun& run : runs) batch.add(run, run.end - run.begin);

  batch.run([=] __device__(const KeyRun& run, int64_t item, Team) {
    const int64_t i = run.begin + item;
    if (slots[i] != kPadding) places[i] = enter(run.set, keys, i);
  });
  batch.run([=] __device__(const KeyRun& run, int64_t item, Team) {
    const int64_t i = run.begin + item;
    if (slots[i] != kPadding) slots[i] = run.set.entries[places[i]].slot;
    firsts[i] = slots[i] == flip(i);
  });
  count_flags(firsts, n, on);
  batch.run([=] __device__(const KeyRun& run, int64_t item, Team) {
    const WorkingSet& set = run.set;
    const int64_t i = run.begin + item;
    if (item == 0) *run.added = firsts[run.end] - firsts[run.begin];
    if (slots[i] >= kPadding) return;
    const int64_t first = flip(slots[i]);
    const int32_t slot = static_cast<int32_t>(set.size + firsts[first] - firsts[run.begin]);
    slots[i] = slot;
    if (first != i) return;
    set.entries[places[i]] = {keys[i], slot, set.epoch};
    set.keys[slot] = keys[i];
    set.rows[slot] = kUnknown;
    set.uses[slot] = 0;
  });
  return firsts;
}

Distinct distinct(const int64_t* keys, const int64_t* rows, Among among, int64_t n,
                  const Context& on) {
  check_positions(n);
  WorkingSet set;
  for (set.num_entries = 1; set.num_entries < 2 * n;) set.num_entries *= 2;
  set.entries = on.zeros<SlotEntry>(set.num_entries);
  set.keys = on.allocate<int64_t>(n);
  set.rows = on.allocate<int64_t>(n);
  set.uses = on.allocate<int64_t>(n);
  int32_t* slots = on.allocate<int32_t>(n);
  for_each(n, on, [=] __device__(int64_t i) {
    const bool wanted = among == Among::kAll || (among == Among::kAbsent) == (rows[i] == kAbsent);
    slots[i] = wanted ? 0 : kPadding;
  });
  Count* count = on.zeros<Count>(1);
  return {set.keys, slots, assign_slots({{set, 0, n, count}}, keys, slots, on), count};
}

void rebuild_slot_map(WorkingSet& shared, const Context& on) {
  const WorkingSet set = shared;
  for_each(set.size, on, [=] __device__(int64_t slot) {
    if (set.rows[slot] == kVacant) return;
    const Count mine = word_for(set, static_cast<int32_t>(slot));
    for (uint64_t position = hash(set.keys[slot]);; ++position) {
      SlotEntry& entry = set.entries[position & (set.num_entries - 1)];
      if (try_to_take(set, entry, mine) != mine) continue;
      entry.key = set.keys[slot];
      return;
    }
  });
}

SlotGuard::~SlotGuard() {
  if (kept_) return;
  try {
    for (WorkingSet* set : sets_) {
      on_.zero(set->entries, set->num_entries);
      rebuild_slot_map(*set, on_);
    }
  } catch (const std::runtime_error&) {
    // These allocate nothing, so the device itself has failed, and every later call will say so.
  }
}

}  // namespace dynemb::cuda
