// The rounds of the search that common/shortlist.h describes.
#include <algorithm>

#include "cpu/kernels.h"

namespace dynemb::cpu {
namespace {

// Calls body(t, i, at) for pivot i of list t, which is pivot `at` of all lists.
template <class Body>
void for_each_pivot(const Shortlists& lists, const Body& body) {
  for (size_t t = 0; t < lists.size(); ++t) {
    for (int64_t i = 0; i < lists[t].num_pivots; ++i) body(t, i, lists[t].first_pivot + i);
  }
}

}  // namespace

void propose_pivots(const Shortlists& lists, const EvictionEntry* entries, const Progress* progress,
                    int rank, int world, int round, Pivot* pivots) {
  for_each_pivot(lists, [&](size_t t, int64_t i, int64_t at) {
    pivots[at] = propose(lists[t], progress[t], entries, i, rank, world, round);
  });
}

void count_at_pivots(const Shortlists& lists, const EvictionEntry* entries,
                     const Progress* progress, const Pivot* pivots, int64_t* counts) {
  for_each_pivot(lists, [&](size_t t, int64_t, int64_t at) {
    counts[at] = count_up_to(lists[t], progress[t], entries, pivots[at]);
  });
}

void narrow_search(const Shortlists& lists, const EvictionEntry* entries, const Pivot* pivots,
                   const int64_t* totals, Progress* progress) {
  for_each_pivot(lists, [&](size_t t, int64_t, int64_t at) {
    const Verdict verdict = judge(lists[t], progress[t].listed, entries, pivots[at], totals[at]);
    progress[t].begin = std::max(progress[t].begin, verdict.begin);
    progress[t].end = std::min(progress[t].end, verdict.end);
    progress[t].found |= verdict.found;
  });
}

}  // namespace dynemb::cpu
