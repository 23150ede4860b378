// Sets the scores of rows, and keeps their shards' queues up to date.
#include "cuda/kernels.h"
#include "cuda/queue.h"

namespace dynemb::cuda {
namespace {

struct Rescoring {
  WorkingSet set;
  Shard shard;
  Scoring scoring;
};

struct Measuring {
  Queue queue;
  int64_t horizon;
};

}  // namespace

void set_scores(Shard& shard, const int64_t* rows, const int64_t* scores, int64_t n,
                const Context& on) {
  for_each(n, on, [=] __device__(int64_t i) {
    set_score(shard, rows[i], {scores[i], *shard.keys.at<int64_t>(rows[i])});
  });
}

void rescore(const std::vector<Scoring>& scorings, const Context& on) {
  Batch<Rescoring> slots(on);
  for (const Scoring& each : scorings)
    slots.add({*each.set, *each.set->shard, each}, each.set->size);
  slots.run([] __device__(const Rescoring& job, int64_t slot, Team) {
    if (job.set.uses[slot] <= 1) return;
    const int64_t row = job.set.rows[slot], old = *job.shard.scores.at<int64_t>(row);
    set_score(job.shard, row, {next_score(job.scoring, job.set, slot, old), job.set.keys[slot]});
  });
}

void measure_queues(const std::vector<Shard*>& shards, const std::vector<int64_t>& horizons,
                    QueueLengths* lengths, const Context& on) {
  std::vector<Measuring> list;
  for (size_t t = 0; t < shards.size(); ++t) list.push_back({shards[t]->queue, horizons[t]});
  const Measuring* jobs = on.upload(list);
  for_each(list.size(), on, [=] __device__(int64_t t) {
    lengths[t] = jobs[t].queue.filled ? measure(jobs[t].queue, jobs[t].horizon) : QueueLengths{};
  });
}

}  // namespace dynemb::cuda
