// Swaps the hottest host rows of a step for the coldest of their rivals in the device tier.
#include "cpu/kernels.h"
#include "cpu/launch.h"

namespace dynemb::cpu {
namespace {

struct Contender {
  int64_t uses, row;
};

// Returns how many pairs have changed places.
int64_t promote_in_table(const Promotion& promotion) {
  const WorkingSet& set = *promotion.set;
  Shard& shard = *set.shard;
  std::vector<Contender> hot, cold;
  for (int64_t slot = 0; slot < set.size; ++slot) {
    if (!has_update(set, slot)) continue;
    const int64_t uses = add_uses(set, shard, slot, promotion.period);
    if (!shard.weights.in_device_tier(set.rows[slot])) hot.push_back({uses, set.rows[slot]});
  }
  for (int64_t i = 0; i < promotion.rivals; ++i) {
    const int64_t row = promotion.rival(shard, i);
    cold.push_back({use_count(shard, row, promotion.period), row});
  }
  std::stable_sort(hot.begin(), hot.end(), [](auto a, auto b) { return a.uses > b.uses; });
  std::stable_sort(cold.begin(), cold.end(), [](auto a, auto b) { return a.uses < b.uses; });
  const int64_t pairs = std::min(hot.size(), cold.size());
  int64_t moves = 0;
  for (; moves < pairs && displaces(hot[moves].uses, cold[moves].uses); ++moves) {
    swap_rows(shard, &hot[moves].row, &cold[moves].row, 1);
  }
  return moves;
}

}  // namespace

void promote(const std::vector<Promotion>& promotions, const std::vector<int64_t*>& moves,
             int threads) {
  for_each_task(promotions.size(), threads_for_slots(promotions, threads), [&](int64_t t) {
    const int64_t count = promote_in_table(promotions[t]);
    if (moves[t] != nullptr) *moves[t] += count;
  });
}

}  // namespace dynemb::cpu
