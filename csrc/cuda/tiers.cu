// Swaps the hottest host rows of a step for the coldest of their rivals in the device tier.
#include "cuda/index.h"
#include "cuda/kernels.h"
#include "cuda/primitives.h"
#include "cuda/records.h"

namespace dynemb::cuda {
namespace {

// A shard has two lists in the sort: its hot rows as (-uses, slot), and then its cold ones as
// (uses, number of the rival).
struct Promoting {
  WorkingSet set;
  Shard shard;
  Promotion promotion;
  int64_t number, first_hot, first_cold;
  int64_t* moves;
};

struct Pair {
  int64_t hot, cold;  // rows
  bool swaps;
};

__device__ Pair pair_of(const Promoting& job, const ListItem* items, int64_t i) {
  const EvictionEntry hot = items[job.first_hot + i].entry, cold = items[job.first_cold + i].entry;
  return {job.set.rows[hot.key], job.promotion.rival(job.shard, cold.key),
          displaces(-hot.score, cold.score)};
}

}  // namespace

void promote(const std::vector<Promotion>& promotions, const std::vector<int64_t*>& moves,
             const Context& on) {
  Batch<Promoting> slots(on), rivals(on), pairs(on), records(on);
  int64_t n = 0;
  for (int64_t t = 0; t < static_cast<int64_t>(promotions.size()); ++t) {
    const Promotion& each = promotions[t];
    const Promoting job{*each.set, *each.set->shard, each, t, n, n + each.host_rows, moves[t]};
    const int64_t num_pairs = smaller(each.host_rows, each.rivals);
    slots.add(job, job.set.size);
    rivals.add(job, each.rivals);
    pairs.add(job, num_pairs);
    records.add(job, num_pairs, team_for_records(job.shard.weights));
    n += each.host_rows + each.rivals;
  }
  records.prepare();
  ListItem* items = on.allocate<ListItem>(n);
  Count* hot_rows = on.zeros<Count>(promotions.size());
  slots.run([=] __device__(const Promoting& job, int64_t slot, Team) {
    if (!has_update(job.set, slot)) return;
    const int64_t uses = add_uses(job.set, job.shard, slot, job.promotion.period);
    if (job.shard.weights.in_device_tier(job.set.rows[slot])) return;
    items[job.first_hot + take_ticket(hot_rows + job.number)] = {2 * job.number, {-uses, slot}};
  });
  rivals.run([=] __device__(const Promoting& job, int64_t i, Team) {
    const int64_t uses =
        use_count(job.shard, job.promotion.rival(job.shard, i), job.promotion.period);
    items[job.first_cold + i] = {2 * job.number + 1, {uses, i}};
  });
  sort_lists(items, n, on);

  pairs.run([=] __device__(const Promoting& job, int64_t i, Team) {
    const Pair pair = pair_of(job, items, i);
    if (!pair.swaps) return;
    redirect(job.shard.index, *job.shard.keys.at<int64_t>(pair.hot), pair.cold);
    redirect(job.shard.index, *job.shard.keys.at<int64_t>(pair.cold), pair.hot);
    if (job.moves != nullptr) take_ticket(job.moves);
  });
  records.run([=] __device__(const Promoting& job, int64_t i, Team team) {
    const Pair pair = pair_of(job, items, i);
    if (!pair.swaps) return;
    job.shard.for_each_field(
        [&](const Pages& pages) { swap_records(pages, pair.hot, pair.cold, team); });
  });
}

}  // namespace dynemb::cuda
