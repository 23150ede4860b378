// Kernels that reach one shard by key, outside a training step.
#include "cuda/index.h"
#include "cuda/kernels.h"
#include "cuda/primitives.h"
#include "cuda/rows.h"
#include "cuda/slots.h"

namespace dynemb::cuda {
namespace {

// Records are made of 16-bit units or wider ones.
__device__ void copy_record(void* to, const void* from, int64_t bytes, Team team) {
  for_columns<uint16_t>(bytes / 2, team, [&](auto columns) {
    columns.put(static_cast<uint16_t*>(to), columns.fetch(static_cast<const uint16_t*>(from)));
  });
}

__device__ void move_record(const Pages& pages, int64_t to, int64_t from, Team team) {
  if (pages.row_bytes == 0) return;
  copy_record(pages.at<char>(to), pages.at<char>(from), pages.row_bytes, team);
}

__device__ void swap_records(const Pages& pages, int64_t row, int64_t other, Team team) {
  for_columns<uint16_t>(pages.row_bytes / 2, team, [&](auto columns) {
    uint16_t *a = pages.at<uint16_t>(row), *b = pages.at<uint16_t>(other);
    const auto of_a = columns.fetch(a), of_b = columns.fetch(b);
    columns.put(a, of_b);
    columns.put(b, of_a);
  });
}

int team_for_records(const Pages& pages) { return team_for(divide_up(pages.row_bytes, 16)); }

}  // namespace

void owners(const int64_t* keys, int64_t n, int world, int64_t* out, const Context& on) {
  for_each(n, on, [=] __device__(int64_t i) { out[i] = owner_of(keys[i], world); });
}

void find(const Shard& shard, const int64_t* keys, int64_t n, int64_t* rows, const Context& on) {
  for_each(n, on, [=] __device__(int64_t i) { rows[i] = row_of_key(shard, keys[i]); });
}

void reindex(Shard& shard, const Context& on) {
  for_each(shard.size, on,
           [=] __device__(int64_t row) { link(shard.index, *shard.keys.at<int64_t>(row), row); });
}

void swap_rows(Shard& shard, const int64_t* rows, const int64_t* others, int64_t n,
               const Context& on) {
  for_each(n, on, [=] __device__(int64_t i) {
    redirect(shard.index, *shard.keys.at<int64_t>(rows[i]), others[i]);
    redirect(shard.index, *shard.keys.at<int64_t>(others[i]), rows[i]);
  });
  for_each(n, team_for_records(shard.weights), on, [=] __device__(int64_t i, Team team) {
    shard.for_each_field(
        [&](const Pages& pages) { swap_records(pages, rows[i], others[i], team); });
  });
}

void insert(Shard& shard, const int64_t* keys, int64_t n, int64_t* rows, const Context& on) {
  if (n == 0) return;
  find(shard, keys, n, rows, on);
  const Distinct fresh = distinct(keys, rows, Among::kAbsent, n, on);
  const int64_t added = on.download(fresh.count, 1)[0];
  for_each(n, on, [=] __device__(int64_t i) {
    if (rows[i] != kAbsent) return shard.mark_changed(rows[i]);
    rows[i] = shard.size + fresh.slots[i];
  });
  for_each(added, team_for_records(shard.state), on, [=] __device__(int64_t i, Team team) {
    if (team.lane == 0) append(shard, fresh.keys[i], shard.size + i);
    initialise_state(shard, shard.size + i, team);
  });
  shard.size += added;
}

// The k-th hole below the new size gets the k-th row that survives above it.
void erase(Shard& shard, const int64_t* keys, int64_t n, const Context& on) {
  if (n == 0) return;
  int64_t* rows = on.allocate<int64_t>(n);
  find(shard, keys, n, rows, on);
  const Distinct going = distinct(keys, rows, Among::kStored, n, on);
  const int64_t count = on.download(going.count, 1)[0], size = shard.size - count;
  if (count == 0) return;
  find(shard, going.keys, count, rows, on);

  uint32_t *holes = allocate_flags(count, on), *gone = on.zero(allocate_flags(count, on), count);
  int64_t* movers = on.allocate<int64_t>(count);
  for_each(count, on, [=] __device__(int64_t i) {
    holes[i] = rows[i] < size;
    if (rows[i] >= size) gone[rows[i] - size] = 1;
  });
  count_flags(holes, count, on);
  count_flags(gone, count, on);

  for_each(count, on, [=] __device__(int64_t i) {
    if (!was_set(gone, i)) movers[i - gone[i]] = size + i;
    redirect(shard.index, going.keys[i], kAbsent);
  });
  for_each(count, team_for_records(shard.weights), on, [=] __device__(int64_t i, Team team) {
    if (!was_set(holes, i)) return;
    const int64_t to = rows[i], from = movers[holes[i]];
    shard.for_each_field([&](const Pages& pages) { move_record(pages, to, from, team); });
    if (team.lane == 0) redirect(shard.index, *shard.keys.at<int64_t>(from), to);
  });
  shard.size = size;
}

void gather(const Pages& pages, const int64_t* rows, int64_t n, char* out, const Context& on) {
  for_each(n, team_for_records(pages), on, [=] __device__(int64_t i, Team team) {
    copy_record(out + i * pages.row_bytes, pages.at<char>(rows[i]), pages.row_bytes, team);
  });
}

void scatter(const Pages& pages, const int64_t* rows, int64_t n, const char* values,
             const Context& on) {
  if (n == 0) return;
  const uint32_t* firsts = distinct(rows, nullptr, Among::kAll, n, on).firsts;
  for_each(n, team_for_records(pages), on, [=] __device__(int64_t i, Team team) {
    if (!was_set(firsts, i)) return;
    copy_record(pages.at<char>(rows[i]), values + i * pages.row_bytes, pages.row_bytes, team);
  });
}

void round_averages(const Shard& shard, const int64_t* keys, int64_t n, int64_t time, float* rows,
                    const Context& on) {
  for_each(n, team_for(shard.dim), on, [=] __device__(int64_t i, Team team) {
    float* row = rows + i * shard.dim;
    for (int32_t c = team.lane; c < shard.dim; c += team.size) {
      row[c] = rounded_average(shard, keys[i], c, time, row[c]);
    }
  });
}

}  // namespace dynemb::cuda
