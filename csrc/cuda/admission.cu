// Admission: counts the uses of keys that are not stored, and lets in those with enough.
#include "cuda/index.h"
#include "cuda/kernels.h"
#include "cuda/primitives.h"
#include "cuda/queue.h"
#include "cuda/records.h"

namespace dynemb::cuda {
namespace {

struct Counting {
  WorkingSet set;
  Shard counts;
  int64_t min_uses;
  KeyCounts* tally;
};

struct Admitting {
  WorkingSet set;
  Shard counts;
  int64_t min_uses, step;
  int64_t first;  // of the set's slots, among those of all sets
};

__device__ void refuse(const Admitting& job, int64_t slot, int64_t row, int64_t uses) {
  *job.counts.weights.at<float>(row) = static_cast<float>(uses);
  set_score(job.counts, row, {job.step, job.set.keys[slot]});
  job.set.uses[slot] = 1;
}

}  // namespace

void count_admissions(const std::vector<Admission>& admissions, const std::vector<int64_t>& tables,
                      KeyCounts* counts, const Context& on) {
  Batch<Counting> slots(on);
  for (size_t i = 0; i < admissions.size(); ++i) {
    const Admission& each = admissions[i];
    slots.add({*each.set, *each.counts, each.min_uses, counts + tables[i]}, each.set->size);
  }
  slots.run([] __device__(const Counting& job, int64_t slot, Team) {
    if (!is_new(job.set, slot)) return;
    const int64_t row = row_of_key(job.counts, job.set.keys[slot]);
    const bool refused = total_uses(job.set, slot, job.counts, row) < job.min_uses;
    if (refused) take_ticket(&job.tally->refused);
    if (refused && row == kAbsent) take_ticket(&job.tally->first_refused);
    if (!refused && row != kAbsent) take_ticket(&job.tally->admitted_later);
  });
}

// Counts come and go in the order of their slots, so that a run can be repeated.
void admit(const std::vector<Admission>& admissions, const std::vector<int64_t>& first_refused,
           const std::vector<int64_t>& admitted_later, const Context& on) {
  Batch<Admitting> slots(on);
  int64_t n = 0;
  for (const Admission& each : admissions) {
    slots.add({*each.set, *each.counts, each.min_uses, each.step, n}, each.set->size);
    n += each.set->size;
  }
  if (n == 0) return;
  uint32_t *coming = allocate_flags(n, on), *going = allocate_flags(n, on);
  int64_t* going_keys = on.allocate<int64_t>(n);
  slots.run([=] __device__(const Admitting& job, int64_t slot, Team) {
    const int64_t at = job.first + slot;
    coming[at] = going[at] = 0;
    if (!is_new(job.set, slot)) return;
    const int64_t row = row_of_key(job.counts, job.set.keys[slot]);
    const int64_t uses = total_uses(job.set, slot, job.counts, row);
    if (uses >= job.min_uses) {
      job.set.uses[slot] = 1 + uses;  // earlier uses count towards an LFU score too
      going[at] = row != kAbsent;
    } else if (row != kAbsent) {
      refuse(job, slot, row, uses);
    } else {
      coming[at] = 1;
    }
  });
  count_flags(coming, n, on);
  count_flags(going, n, on);
  slots.run([=] __device__(const Admitting& job, int64_t slot, Team) {
    const int64_t at = job.first + slot;
    if (was_set(going, at)) going_keys[going[at]] = job.set.keys[slot];
    if (!was_set(coming, at)) return;
    const int64_t row = job.counts.size + coming[at] - coming[job.first];
    append(job.counts, job.set.keys[slot], row);
    refuse(job, slot, row, job.set.uses[slot] - 1);
  });

  std::vector<Erasure> erasures;
  const int64_t* keys = going_keys;
  for (size_t i = 0; i < admissions.size(); keys += admitted_later[i++]) {
    admissions[i].counts->size += first_refused[i];
    erasures.push_back({admissions[i].counts, keys, 1, admitted_later[i]});
  }
  erase_stored(erasures, on);
}

}  // namespace dynemb::cuda
