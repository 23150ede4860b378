// Kernels that reach one shard by key, outside a training step.
#include "cuda/index.h"
#include "cuda/kernels.h"
#include "cuda/primitives.h"
#include "cuda/records.h"
#include "cuda/slots.h"

namespace dynemb::cuda {
namespace {

struct Erasing {
  Shard shard;  // with its new size
  Erasure erasure;
  int64_t first;  // of its keys, among those of all shards

  __device__ int64_t key(int64_t i) const { return erasure.keys[i * erasure.stride]; }
};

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

// The k-th hole below a shard's new size gets the k-th row that survives above it.
void erase_stored(const std::vector<Erasure>& erasures, const Context& on) {
  Batch<Erasing> keys(on), records(on);
  int64_t n = 0;
  for (const Erasure& erasure : erasures) {
    Erasing job{*erasure.shard, erasure, n};
    job.shard.size -= erasure.count;
    keys.add(job, erasure.count);
    records.add(job, erasure.count, team_for_records(job.shard.weights));
    n += erasure.count;
  }
  if (n == 0) return;
  records.prepare();
  uint32_t *holes = allocate_flags(n, on), *gone = on.zero(allocate_flags(n, on), n);
  int64_t *rows = on.allocate<int64_t>(n), *movers = on.allocate<int64_t>(n);
  keys.run([=] __device__(const Erasing& job, int64_t i, Team) {
    const int64_t row = rows[job.first + i] = row_of_key(job.shard, job.key(i));
    holes[job.first + i] = row < job.shard.size;
    if (row >= job.shard.size) gone[job.first + row - job.shard.size] = 1;
  });
  count_flags(holes, n, on);
  count_flags(gone, n, on);

  // Each shard has as many holes as movers, so one numbering serves all shards.
  keys.run([=] __device__(const Erasing& job, int64_t i, Team) {
    const int64_t at = job.first + i;
    if (!was_set(gone, at)) movers[at - gone[at]] = job.shard.size + i;
    redirect(job.shard.index, job.key(i), kAbsent);
  });
  records.run([=] __device__(const Erasing& job, int64_t i, Team team) {
    if (!was_set(holes, job.first + i)) return;
    const Shard& shard = job.shard;
    const int64_t to = rows[job.first + i], from = movers[holes[job.first + i]];
    shard.for_each_field([&](const Pages& pages) { move_record(pages, to, from, team); });
    if (team.lane == 0) redirect(shard.index, *shard.keys.at<int64_t>(from), to);
  });
  for (const Erasure& erasure : erasures) erasure.shard->size -= erasure.count;
}

void erase(Shard& shard, const int64_t* keys, int64_t n, const Context& on) {
  if (n == 0) return;
  int64_t* rows = on.allocate<int64_t>(n);
  find(shard, keys, n, rows, on);
  const Distinct going = distinct(keys, rows, Among::kStored, n, on);
  const int64_t count = on.download(going.count, 1)[0];
  erase_stored({{&shard, going.keys, 1, count}}, on);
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

}  // namespace dynemb::cuda
