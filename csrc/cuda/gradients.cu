// Kernels that move gradients into messages, and add those that arrive.
#include "cuda/kernels.h"
#include "cuda/rows.h"
#include "cuda/slots.h"

namespace dynemb::cuda {
namespace {

// The records of one rank and set. They hold `width` of the set's `dim` columns.
struct Segment {
  WorkingSet set;
  int64_t dim, first_column, width;
  Dtype dtype;
  GradientRecord layout;
  char* records;
  const int32_t* slots = nullptr;

  Segment(const WorkingSet& set, int rank, bool bfloat16, const char* records)
      : set(set),
        dim(set.shard->dim),
        first_column(set.shard->shard_ranks.columns_begin(rank, dim)),
        width(set.shard->shard_ranks.columns_end(rank, dim) - first_column),
        dtype(bfloat16 ? Dtype::kBFloat16 : Dtype::kFloat32),
        layout(set, width, bfloat16),
        records(const_cast<char*>(records)) {}

  int team_size() const { return team_for_rows(width, dtype); }

  __device__ int64_t* fields(int64_t i) const {
    return reinterpret_cast<int64_t*>(records + i * layout.bytes);
  }

  // Calls f(row of record i, its slot's sum, columns) for this thread's columns.
  template <class F>
  __device__ __forceinline__ void for_row(int64_t i, Team team, const F& f) const {
    float* sum = set.grads + slots[i] * dim + first_column;
    const auto run = [&](auto element) {
      using Element = decltype(element);
      Element* row = reinterpret_cast<Element*>(records + i * layout.bytes + layout.row_offset);
      for_columns<Element>(width, team, [&](auto columns) { f(row, sum, columns); });
    };
    dtype == Dtype::kFloat32 ? run(float{}) : run(BFloat16{});
  }
};

__device__ void write_record(const Segment& segment, int64_t i, Team team) {
  segment.for_row(i, team, [](auto* row, const float* sum, auto columns) {
    columns.store(row, columns.load(sum));
  });
  if (team.lane != 0) return;
  const WorkingSet& set = segment.set;
  const int32_t slot = segment.slots[i];
  int64_t* fields = segment.fields(i);
  fields[GradientRecord::kKey] = set.keys[slot];
  fields[GradientRecord::kCountedUses] = set.uses[slot] - 1;
  if (set.scores) fields[GradientRecord::kScore] = set.scores[slot];
}

__device__ void add_record(const Segment& segment, int64_t i, Team team) {
  const WorkingSet& set = segment.set;
  const int64_t slot = segment.slots[i], uses = set.uses[slot];
  segment.for_row(i, team, [&](const auto* row, float* sum, auto columns) {
    const auto before = columns.load(uses != 0 ? sum : nullptr), term = columns.load(row);
    columns.put(sum, columns.make([&](int k) { return before.at[k] + term.at[k]; }));
  });
  team.sync();  // all have read `uses`
  if (team.lane != 0) return;
  const int64_t* fields = segment.fields(i);
  const int64_t score = set.scores ? fields[GradientRecord::kScore] : kNoScore;
  note_uses(set, slot, uses, fields[GradientRecord::kCountedUses], score);
}

std::vector<Segment> cut(const Sets& sets, const std::vector<bool>& bfloat16, int world,
                         const int64_t* counts, const char* message) {
  std::vector<Segment> segments;
  for (int rank = 0; rank < world; ++rank) {
    for (size_t t = 0; t < sets.size(); ++t) {
      message +=
          *counts++ * segments.emplace_back(*sets[t], rank, bfloat16[t], message).layout.bytes;
    }
  }
  return segments;
}

}  // namespace

void pack_gradients(const Sets& sets, const std::vector<bool>& bfloat16, int world,
                    const int64_t* starts, const int64_t* counts, const int32_t* order,
                    char* message, const Context& on) {
  Batch<Segment> records(on), slots(on);
  for (Segment& segment : cut(sets, bfloat16, world, counts, message)) {
    segment.slots = order + *starts++;
    records.add(segment, *counts, segment.team_size());
    slots.add(segment, *counts++);
  }
  records.run([] __device__(const Segment& s, int64_t i, Team team) { write_record(s, i, team); });
  // Afterwards, since a slot may be in several segments.
  slots.run([] __device__(const Segment& s, int64_t i, Team) { s.set.uses[s.slots[i]] = 0; });
}

void merge_gradients(const Sets& sets, const std::vector<bool>& bfloat16, int world,
                     const int64_t* counts, const char* message, const Context& on) {
  const int64_t tables = sets.size();
  std::vector<Segment> segments = cut(sets, bfloat16, world, counts, message);
  int64_t n = 0;
  for (size_t i = 0; i < segments.size(); ++i) n += counts[i];
  if (n == 0) return;
  int64_t* keys = on.allocate<int64_t>(n);
  int32_t* slots = on.zeros<int32_t>(n);
  Report report(tables, on);

  Batch<Segment> all(on);
  std::vector<KeyRun> runs;
  for (int64_t t = 0, used = 0; t < tables; ++t) {
    const int64_t begin = used;
    for (size_t i = t; i < segments.size(); i += tables) {
      segments[i].slots = slots + used;
      all.add(segments[i], counts[i]);
      used += counts[i];
    }
    runs.push_back({*sets[t], begin, used, report.take(1)});
  }
  // One rank sends a key once, so its records can be added in parallel.
  std::vector<Batch<Segment>> by_rank(world, Batch<Segment>(on));
  for (size_t i = 0; i < segments.size(); ++i) {
    by_rank[i / tables].add(segments[i], counts[i], segments[i].team_size());
  }
  for (Batch<Segment>& batch : by_rank) batch.prepare();

  SlotGuard guard(sets, on);
  all.run([=] __device__(const Segment& s, int64_t i, Team) {
    keys[s.slots - slots + i] = s.fields(i)[GradientRecord::kKey];
  });
  assign_slots(runs, keys, slots, on);
  report.wait();
  guard.keep();
  for (int64_t t = 0; t < tables; ++t) sets[t]->size += report[runs[t].added];
  for (Batch<Segment>& batch : by_rank) {
    batch.run([] __device__(const Segment& s, int64_t i, Team team) { add_record(s, i, team); });
  }
}

}  // namespace dynemb::cuda
