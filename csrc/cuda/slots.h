// Deduplication: a slot for each distinct key, in order of first appearance as on the CPU.
#pragma once

#include <vector>

#include "common/batch.h"
#include "cuda/context.h"

namespace dynemb::cuda {

// Keys `begin` to `end - 1` of a list belong to one set, which has room for them all.
struct KeyRun {
  WorkingSet set;
  int64_t begin, end;
  Count* added;  // gets the number of new slots; the caller adds it to the set's size
};

// Sets slots[i] for keys[i], unless it is kPadding already. The runs cover the list in order.
// Returns, as `count_flags` does, which keys made a slot. It does not wait.
const uint32_t* assign_slots(const std::vector<KeyRun>& runs, const int64_t* keys, int32_t* slots,
                             const Context& on);

// The distinct ones among some keys.
struct Distinct {
  const int64_t* keys;
  const int32_t* slots;    // for each of the given keys, its place in `keys`, or kPadding
  const uint32_t* firsts;  // which of the given keys appear for the first time
  const Count* count;
};

enum class Among { kAll, kAbsent, kStored };

// `rows`, which `Among::kAll` does without, has each key's row number or kAbsent.
Distinct distinct(const int64_t* keys, const int64_t* rows, Among among, int64_t n,
                  const Context& on);

// If a call fails between giving out slots and raising the sets' sizes, this takes the slots back.
class SlotGuard {
 public:
  SlotGuard(const Sets& sets, const Context& on) : sets_(sets), on_(on) {}
  ~SlotGuard();
  void keep() { kept_ = true; }

 private:
  const Sets& sets_;
  const Context& on_;
  bool kept_ = false;
};

}  // namespace dynemb::cuda
