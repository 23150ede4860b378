// The start of a lookup: ids get slots.
#include "cpu/lookup.h"
#include "cpu/probing.h"

namespace dynemb::cpu {
namespace {

int64_t num_winners(const Feature& f) {
  return f.pooling == Pooling::kMax ? f.num_bags * dim_of(f) : 0;
}

void assign_feature(Feature& f) {
  if (f.pooling != Pooling::kNone) {
    if (f.num_offsets > f.num_bags) f.num_ids = f.offsets[f.num_bags];
    if (f.num_bags == 0) f.num_ids = 0;
    std::copy_n(f.offsets, f.num_bags, f.bounds);
    f.bounds[f.num_bags] = static_cast<int32_t>(f.num_ids);
  }
  const int64_t* ids = f.ids;
  int32_t* slots = f.slots;
  const auto key_at = [=](int64_t i) { return ids[i]; };
  if (f.has_padding) {
    assign_unless(*f.set, f.num_ids, key_at, [&](int64_t i) { return ids[i] == f.padding; }, slots);
  } else {
    assign_each(*f.set, f.num_ids, key_at, [=](int64_t i, int32_t slot) { slots[i] = slot; });
  }
  int32_t last = kPadding;
  for (int64_t i = 0; i < f.num_ids; ++i) last = std::max(last, slots[i]);
  f.last_slot = last;
}

}  // namespace

std::pair<int64_t, int64_t> check_offsets(const Features& features) {
  for (size_t job = 0; job < features.size(); ++job) {
    const Feature& f = features[job];
    for (int64_t i = 0; i < f.num_offsets; ++i) {
      const int64_t low = i ? f.offsets[i - 1] : 0, high = i ? f.num_ids : 0;
      if (f.offsets[i] < low || f.offsets[i] > high) return {job, i};
    }
  }
  return {-1, -1};
}

int64_t scratch_size(const Features& features) {
  int64_t size = 0;
  for (const Feature& f : features) size += f.num_ids + f.num_bags + 1 + num_winners(f);
  return size;
}

void assign(Features& features, int32_t* scratch, int threads) {
  for (Feature& f : features) {
    f.slots = scratch;
    f.bounds = f.slots + f.num_ids;
    f.winners = f.bounds + f.num_bags + 1;
    scratch = f.winners + num_winners(f);
  }
  const auto groups = group_by_set(features.size(), [&](int64_t i) { return features[i].set; });
  for_each_task(groups.size(), threads_for(total_ids(features), threads), [&](int64_t g) {
    for (int64_t i : groups[g]) run_vectorised([&] { assign_feature(features[i]); });
  });
}

}  // namespace dynemb::cpu
