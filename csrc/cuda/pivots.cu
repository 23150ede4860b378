// The rounds of the search that common/shortlist.h describes. A thread has one pivot.
#include "cuda/kernels.h"
#include "cuda/launch.h"

namespace dynemb::cuda {
namespace {

struct Searching {
  Shortlist list;
  int64_t number;
};

Batch<Searching> each_pivot(const Shortlists& lists, const Context& on) {
  Batch<Searching> batch(on);
  for (size_t t = 0; t < lists.size(); ++t) {
    batch.add({lists[t], static_cast<int64_t>(t)}, lists[t].num_pivots);
  }
  return batch;
}

}  // namespace

void propose_pivots(const Shortlists& lists, const EvictionEntry* entries, const Progress* progress,
                    int rank, int world, int round, Pivot* pivots, const Context& on) {
  each_pivot(lists, on).run([=] __device__(const Searching& job, int64_t i, Team) {
    pivots[job.list.first_pivot + i] =
        propose(job.list, progress[job.number], entries, i, rank, world, round);
  });
}

void count_at_pivots(const Shortlists& lists, const EvictionEntry* entries,
                     const Progress* progress, const Pivot* pivots, int64_t* counts,
                     const Context& on) {
  each_pivot(lists, on).run([=] __device__(const Searching& job, int64_t i, Team) {
    const int64_t at = job.list.first_pivot + i;
    counts[at] = count_up_to(job.list, progress[job.number], entries, pivots[at]);
  });
}

void narrow_search(const Shortlists& lists, const EvictionEntry* entries, const Pivot* pivots,
                   const int64_t* totals, Progress* progress, const Context& on) {
  each_pivot(lists, on).run([=] __device__(const Searching& job, int64_t i, Team) {
    Progress& mine = progress[job.number];
    const int64_t at = job.list.first_pivot + i;
    const Verdict verdict = judge(job.list, mine.listed, entries, pivots[at], totals[at]);
    keep_highest(&mine.begin, verdict.begin);
    keep_lowest(&mine.end, verdict.end);
    keep_highest(&mine.found, verdict.found);
  });
}

}  // namespace dynemb::cuda
