// Admission: counts the uses of keys that are not stored, and lets in those with enough.
#include "cpu/kernels.h"
#include "cpu/launch.h"
#include "cpu/probing.h"

namespace dynemb::cpu {
namespace {

// Calls body(slot, row, uses) for each new key, with the row of its admission count or kAbsent, and
// its uses in all steps. The body may append rows.
template <class Body>
void for_each_new_key(const Admission& admission, const Body& body) {
  const WorkingSet set = *admission.set;
  const Shard& counts = *admission.counts;
  const auto test = [&](int64_t slot) { return is_new(set, slot); };
  for_each_selection(set.size, test, [&](const Selection& slots) {
    int64_t rows[kGrain];
    find_all(counts.index, slots.size(), [&](int64_t i) { return set.keys[slots[i]]; }, rows);
    for (int64_t i = 0; i < slots.size(); ++i) {
      const int64_t ahead = rows[std::min(i + kEntriesAhead, slots.size() - 1)];
      if (ahead != kAbsent) prefetch(counts.weights.at<float>(ahead));
      body(slots[i], rows[i], total_uses(set, slots[i], counts, rows[i]));
    }
  });
}

void admit_to_table(const Admission& admission) {
  const WorkingSet& set = *admission.set;
  Shard& counts = *admission.counts;
  std::vector<int64_t> admitted_keys, refused_rows;
  for_each_new_key(admission, [&](int64_t slot, int64_t row, int64_t uses) {
    const bool admitted = uses >= admission.min_uses;
    set.uses[slot] = admitted ? 1 + uses : 1;  // earlier uses count towards an LFU score too
    if (admitted) {
      if (row != kAbsent) admitted_keys.push_back(set.keys[slot]);
      return;
    }
    if (row == kAbsent) row = append(counts, set.keys[slot]);
    *counts.weights.at<float>(row) = static_cast<float>(uses);
    refused_rows.push_back(row);
  });
  const std::vector<int64_t> steps(refused_rows.size(), admission.step);
  set_scores(counts, refused_rows.data(), steps.data(), steps.size());
  erase(counts, admitted_keys.data(), admitted_keys.size());
}

}  // namespace

void count_admissions(const std::vector<Admission>& admissions, const std::vector<int64_t>& tables,
                      KeyCounts* counts, int threads) {
  for_each_task(admissions.size(), threads_for_slots(admissions, threads), [&](int64_t i) {
    KeyCounts tally = counts[tables[i]];
    for_each_new_key(admissions[i], [&](int64_t, int64_t row, int64_t uses) {
      const bool refused = uses < admissions[i].min_uses;
      tally.refused += refused;
      tally.first_refused += refused & (row == kAbsent);
      tally.admitted_later += !refused & (row != kAbsent);
    });
    counts[tables[i]] = tally;
  });
}

void admit(const std::vector<Admission>& admissions, const std::vector<int64_t>&,
           const std::vector<int64_t>&, int threads) {
  for_each_task(admissions.size(), threads_for_slots(admissions, threads),
                [&](int64_t i) { admit_to_table(admissions[i]); });
}

}  // namespace dynemb::cpu
