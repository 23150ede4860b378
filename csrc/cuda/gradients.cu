// Kernels that move gradients into messages, and add those that arrive. Each takes the same number
// of launches for any number of ranks and tables.
#include "cuda/kernels.h"
#include "cuda/primitives.h"
#include "cuda/rows.h"
#include "cuda/slots.h"

namespace dynemb::cuda {
namespace {

// The records of one rank and set. They hold `width` of the set's `dim` columns.
struct Segment {
  const WorkingSet* set;  // on the device
  int64_t dim, first_column, width;
  Dtype dtype;
  GradientRecord layout;
  char* records;
  int64_t first = 0;  // of its records, in a list of all

  int team_size() const { return team_for_rows(width, dtype); }

  __device__ int64_t* record(int64_t i) const {
    return reinterpret_cast<int64_t*>(records + i * layout.bytes);
  }
};

template <class Element>
__device__ Element* row_in(const int64_t* record, GradientRecord layout) {
  return reinterpret_cast<Element*>(const_cast<int64_t*>(record) + layout.row_offset / 8);
}

template <class Element>
__device__ void store_row(const Segment& segment, int64_t* record, const float* grad, Team team) {
  Element* row = row_in<Element>(record, segment.layout);
  for_columns<Element>(segment.width, team,
                       [&](auto columns) { columns.store(row, columns.load(grad)); });
}

__device__ void write_record(const Segment& segment, int64_t i, int64_t slot, Team team) {
  const WorkingSet& set = *segment.set;
  const float* grad = set.grads + slot * segment.dim + segment.first_column;
  int64_t* record = segment.record(i);
  if (segment.dtype == Dtype::kFloat32) {
    store_row<float>(segment, record, grad, team);
  } else {
    store_row<BFloat16>(segment, record, grad, team);
  }
  if (team.lane != 0) return;
  record[GradientRecord::kKey] = set.keys[slot];
  record[GradientRecord::kCountedUses] = set.uses[slot] - 1;
  if (set.scores) record[GradientRecord::kScore] = set.scores[slot];
}

// The records that have come for one slot, in rank order: `begin` to `end - 1` of a sorted list.
struct Arrivals {
  const int64_t* const* records;
  const uint32_t* order;
  int64_t begin, end;

  __device__ const int64_t* operator[](int64_t i) const { return records[order[i]]; }
};

template <class Element>
__device__ void add_rows(const Segment& like, Arrivals arrivals, float* grad, bool touched,
                         Team team) {
  for_columns<Element>(like.width, team, [&](auto columns) {
    auto sum = columns.load(touched ? grad : nullptr);
    for (int64_t i = arrivals.begin; i < arrivals.end; ++i) {
      const auto term = columns.load(row_in<const Element>(arrivals[i], like.layout));
      sum = columns.make([&](int k) { return sum.at[k] + term.at[k]; });
    }
    columns.put(grad, sum);
  });
}

__device__ void add_records(const Segment& like, Arrivals arrivals, int64_t slot, Team team) {
  const WorkingSet& set = *like.set;
  const bool touched = set.uses[slot] != 0;
  team.sync();  // all have read `uses`
  // Before the rows, whose loop then has more registers.
  for (int64_t i = arrivals.begin; i < arrivals.end && team.lane == 0; ++i) {
    const int64_t score = set.scores ? arrivals[i][GradientRecord::kScore] : kNoScore;
    note_uses(set, slot, set.uses[slot], arrivals[i][GradientRecord::kCountedUses], score);
  }
  float* grad = set.grads + slot * like.dim;
  if (like.dtype == Dtype::kFloat32) {
    add_rows<float>(like, arrivals, grad, touched, team);
  } else {
    add_rows<BFloat16>(like, arrivals, grad, touched, team);
  }
}

std::vector<Segment> split(const Sets& sets, const std::vector<bool>& bfloat16, int world,
                           const int64_t* counts, const char* message, const Context& on) {
  std::vector<WorkingSet> views;
  for (const WorkingSet* set : sets) views.push_back(*set);
  const WorkingSet* uploaded = on.upload(views);
  std::vector<Segment> segments;
  for (int rank = 0; rank < world; ++rank) {
    for (size_t t = 0; t < sets.size(); ++t) {
      const Shard& shard = *sets[t]->shard;
      const int64_t first_column = shard.shard_ranks.columns_begin(rank, shard.dim);
      const int64_t width = shard.shard_ranks.columns_end(rank, shard.dim) - first_column;
      const GradientRecord layout(*sets[t], width, bfloat16[t]);
      const Dtype dtype = bfloat16[t] ? Dtype::kBFloat16 : Dtype::kFloat32;
      segments.push_back({uploaded + t, shard.dim, first_column, width, dtype, layout,
                          const_cast<char*>(message)});
      message += *counts++ * layout.bytes;
    }
  }
  return segments;
}

// One set's records from all ranks. A slot's label is `base + slot`, so sets keep their order.
struct Merging {
  Segment like;
  int64_t end, base;
};

}  // namespace

void pack_gradients(const Sets& sets, const std::vector<bool>& bfloat16, int world,
                    const int64_t* starts, const int64_t* counts, const int32_t* order,
                    char* message, const Context& on) {
  Batch<Segment> records(on), slots(on);
  for (Segment& segment : split(sets, bfloat16, world, counts, message, on)) {
    segment.first = *starts++;
    records.add(segment, *counts, segment.team_size());
    slots.add(segment, *counts++);
  }
  slots.prepare();
  records.run([=] __device__(const Segment& s, int64_t i, Team team) {
    write_record(s, i, order[s.first + i], team);
  });
  // Afterwards, since a slot may be in several segments.
  slots.run(
      [=] __device__(const Segment& s, int64_t i, Team) { s.set->uses[order[s.first + i]] = 0; });
}

// Records are sorted by slot. The sort is stable, so one team can add a slot's in rank order.
void merge_gradients(const Sets& sets, const std::vector<bool>& bfloat16, int world,
                     const int64_t* counts, const char* message, const Context& on) {
  const int64_t tables = sets.size();
  std::vector<Segment> segments = split(sets, bfloat16, world, counts, message, on);
  Report report(tables, on);
  Batch<Segment> by_segment(on);
  Batch<Merging> labelling(on), adding(on);
  std::vector<KeyRun> runs;
  int64_t n = 0, num_labels = 0;
  for (int64_t t = 0; t < tables; ++t) {
    const int64_t begin = n;
    for (size_t i = t; i < segments.size(); i += tables) {
      segments[i].first = n;
      by_segment.add(segments[i], counts[i]);
      n += counts[i];
    }
    runs.push_back({*sets[t], begin, n, report.take(1)});
    labelling.add({segments[t], n, num_labels}, n - begin);
    adding.add({segments[t], n, num_labels}, n - begin, segments[t].team_size());
    num_labels += sets[t]->size + n - begin;
  }
  if (n == 0) return;
  check_positions(num_labels);
  int64_t* keys = on.allocate<int64_t>(n);
  int32_t* slots = on.zeros<int32_t>(n);
  const int64_t** records = on.allocate<const int64_t*>(n);
  uint32_t *labels = on.allocate<uint32_t>(n), *positions = on.allocate<uint32_t>(n);
  uint32_t* order = on.allocate<uint32_t>(n);
  adding.prepare();

  SlotGuard guard(sets, on);
  by_segment.run([=] __device__(const Segment& s, int64_t i, Team) {
    records[s.first + i] = s.record(i);
    keys[s.first + i] = s.record(i)[GradientRecord::kKey];
  });
  assign_slots(runs, keys, slots, on);
  labelling.run([=] __device__(const Merging& job, int64_t item, Team) {
    const int64_t i = job.like.first + item;
    labels[i] = static_cast<uint32_t>(job.base + slots[i]);
    positions[i] = static_cast<uint32_t>(i);
  });
  const uint32_t* sorted = sort_by_key(labels, positions, order, n, num_labels - 1, on);
  adding.run([=] __device__(const Merging& job, int64_t item, Team team) {
    Arrivals arrivals{records, order, job.like.first + item, job.like.first + item + 1};
    const uint32_t label = sorted[arrivals.begin];
    if (item > 0 && sorted[arrivals.begin - 1] == label) return;
    while (arrivals.end < job.end && sorted[arrivals.end] == label) ++arrivals.end;
    add_records(job.like, arrivals, label - job.base, team);
  });
  report.wait();
  guard.keep();
  for (int64_t t = 0; t < tables; ++t) sets[t]->size += report[runs[t].added];
}

}  // namespace dynemb::cuda
