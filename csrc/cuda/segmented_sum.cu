// The sorted terms are cut into spans. A team takes one span, and adds up each slot's terms within
// it. If the slot began in that span, the sum goes into the slot. If not, it goes into a list that
// is `kSpan` times shorter, which the next launch treats alike. So a hot key is split over many
// teams, and every team adds `kSpan` rows, however the ids are distributed.
#include "cuda/rows.h"
#include "cuda/segmented_sum.h"

namespace dynemb::cuda {
namespace {

constexpr int64_t kSpan = 32;

// Adds up to kAtOnce terms. Each loop starts all its loads before the next one uses any.
__device__ __forceinline__ void add_terms(const Level& level, int begin, int end,
                                          Columns<4> columns, Chunk<float, 4>& sum) {
  const Term* terms[kAtOnce];
  const float* rows[kAtOnce];
  Packed<float, 4> values[kAtOnce];
#pragma unroll
  for (int r = 0; r < kAtOnce; ++r) terms[r] = &level.term(begin + r < end ? begin + r : begin);
#pragma unroll
  for (int r = 0; r < kAtOnce; ++r) rows[r] = begin + r < end ? terms[r]->row : nullptr;
#pragma unroll
  for (int r = 0; r < kAtOnce; ++r) values[r] = columns.fetch(rows[r]);
#pragma unroll
  for (int r = 0; r < kAtOnce; ++r) {
    if (rows[r] == nullptr) return;
    const Term& term = *terms[r];
    const auto winners = columns.fetch(term.winners);
    sum = columns.make([&](int k) {
      const bool counts = term.winners == nullptr || winners[k] == term.position;
      return sum.at[k] + (counts ? term.weight * values[r][k] : 0.0f);
    });
  }
}

// The terms from `begin` to `end - 1`, which are all that one span has of their slot.
struct Run {
  const Level& level;
  int begin, end;

  __device__ uint32_t label() const { return level.sorted[begin]; }
  __device__ bool is_padding() const { return label() == level.labels.none; }
  __device__ bool opens_slot() const { return begin == 0 || level.sorted[begin - 1] != label(); }
  __device__ int64_t slot() const { return label() - level.labels.base; }
  __device__ int64_t span() const { return begin / kSpan; }

  // Where their sum goes.
  __device__ float* row() const {
    return opens_slot() ? level.set.grads + slot() * level.dim
                        : level.next_rows + span() * level.dim;
  }
};

__device__ __forceinline__ void add_rows(const Run& run, Team team) {
  const bool touched = run.opens_slot() && run.level.set.uses[run.slot()] != 0;
  float* row = run.row();
  for_columns<float>(run.level.dim, team, [&](Columns<4> columns) {
    auto sum = columns.load(touched ? row : nullptr);  // an untouched slot holds garbage
    for (int i = run.begin; i < run.end; i += kAtOnce)
      add_terms(run.level, i, run.end, columns, sum);
    columns.put(row, sum);
  });
}

__device__ void add_uses(const Run& run) {
  const Level& level = run.level;
  Term total{run.row(), nullptr, kNoScore, 1.0f, 0, 0};
  for (int i = run.begin; i < run.end; ++i) {
    total.counted_uses += level.term(i).counted_uses;
    total.score = larger(total.score, level.term(i).score);
  }
  if (run.opens_slot()) {
    note_uses(level.set, run.slot(), level.set.uses[run.slot()], total.counted_uses, total.score);
  } else {
    level.next_terms[run.span()] = total;
  }
}

__device__ void add_span(const Level& level, int64_t span, Team team) {
  const auto ends_span = [&](int i) { return i % kSpan == 0 || i == level.size; };
  const int first = span * kSpan;
  Run run{level, first, first};
  if (level.next_sorted && team.lane == 0) {
    level.next_sorted[span] = run.opens_slot() ? level.labels.none : run.label();
  }
  do {
    run.begin = run.end++;
    while (!ends_span(run.end) && level.sorted[run.end] == run.label()) ++run.end;
    if (run.is_padding()) continue;
    add_rows(run, team);
    team.sync();  // all have read `uses`
    if (team.lane == 0) add_uses(run);
  } while (!ends_span(run.end));
}

// Gives the levels room for their partial sums, and returns the levels that add those.
std::vector<Level> next_levels(std::vector<Level>& levels, const Context& on) {
  const auto spans_of = [](const Level& l) {
    return l.size > kSpan ? divide_up(l.size, kSpan) : 0;
  };
  const auto floats_of = [&](const Level& l) { return divide_up(spans_of(l) * l.dim, 4) * 4; };
  int64_t spans = 0, floats = 0;
  for (const Level& level : levels) spans += spans_of(level), floats += floats_of(level);
  uint32_t* sorted = on.allocate<uint32_t>(spans);
  Term* terms = on.allocate<Term>(spans);
  float* rows = on.allocate<float>(floats);
  std::vector<Level> next;
  for (Level& level : levels) {
    if (spans_of(level) == 0) continue;
    level.next_sorted = sorted, level.next_terms = terms, level.next_rows = rows;
    next.push_back({level.set, level.dim, spans_of(level), level.labels, sorted, nullptr, terms});
    sorted += spans_of(level), terms += spans_of(level), rows += floats_of(level);
  }
  return next;
}

}  // namespace

void segmented_sum(std::vector<Level> levels, const Context& on) {
  // All memory is taken before the first sum, so running out of it adds nothing.
  std::vector<Batch<Level>> batches;
  while (!levels.empty()) {
    std::vector<Level> next = next_levels(levels, on);
    Batch<Level>& batch = batches.emplace_back(on);
    for (const Level& level : levels) {
      batch.add(level, divide_up(level.size, kSpan), team_for_rows(level.dim));
    }
    batch.prepare();
    levels = std::move(next);
  }
  for (Batch<Level>& batch : batches) {
    batch.run(
        [] __device__(const Level& level, int64_t i, Team team) { add_span(level, i, team); });
  }
}

}  // namespace dynemb::cuda
