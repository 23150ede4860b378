// Lists the lowest rows of all shards in one sort, with no wait.
//
// A shard brings the pushed entries of its queue and a window at the front of the sorted ones. If
// the queue runs low, it brings the rows below a cutoff instead. What is live goes back into the
// queue. Windows and cutoffs are guesses, and a bad one makes a list short but never wrong.
#include "cuda/index.h"
#include "cuda/kernels.h"
#include "cuda/primitives.h"
#include "cuda/queue.h"
#include "cuda/records.h"

namespace dynemb::cuda {
namespace {

// The cutoff is this sample in ascending order, so it is off by about a tenth.
constexpr int64_t kCutoffSample = 128;

// What the kernels of one call pass on to each other about a shard.
struct Tally {
  int64_t below_cutoff;
  int64_t live, covered;  // entries; the covered ones are the first
};

struct Listing {
  Shard shard;
  Shortlist list;
  int64_t number;
  bool refills;
  int64_t pushed, first_sorted, window;  // of the queue, unless it refills
  int64_t first_item, items;
  int64_t first_sample, samples;

  // An item that is no entry sorts behind those of its shard.
  __device__ ListItem item(EvictionEntry entry) const { return {2 * number, entry}; }
  __device__ ListItem padding() const { return {2 * number + 1, {}}; }

  __device__ EvictionEntry entry_of(int64_t row) const {
    return {*shard.scores.at<int64_t>(row), *shard.keys.at<int64_t>(row)};
  }
};

__device__ bool is_padding(const ListItem& item) { return item.list % 2 != 0; }

__device__ bool is_live(const Shard& shard, EvictionEntry entry) {
  const int64_t row = row_of_key(shard, entry.key);
  return row != kAbsent && *shard.scores.at<int64_t>(row) == entry.score;
}

// Decides where a shard's items come from, and how many there are.
Listing plan(const Shortlist& list, const QueueLengths& lengths) {
  const Shard& shard = *list.shard;
  const Queue& queue = shard.queue;
  Listing job{shard, list};
  job.first_sorted = end_of(queue) - lengths.sorted;
  const bool runs_low = lengths.sorted + lengths.pushed - queue.last_evicted < 2 * list.room;
  job.refills = !queue.filled || lengths.pushed > job.first_sorted ||
                lengths.covered_score < list.horizon ||
                (runs_low && lengths.covered_score != INT64_MAX);
  if (job.refills) {
    job.items = smaller(larger(end_of(queue) / 2, 2 * list.room + 128), shard.size);
    // The cutoff aims at two thirds of the items.
    if (job.items < shard.size) job.samples = kCutoffSample * 3 * shard.size / (2 * job.items);
  } else {
    const int64_t doomed = larger(lengths.expired, queue.last_evicted);
    job.window = smaller(doomed + 4 * list.room + 256, lengths.sorted);
    job.pushed = lengths.pushed;
    job.items = job.pushed + job.window;
  }
  return job;
}

// The jobs of one call, on the host and on the device.
struct Listings {
  std::vector<Listing> jobs;
  const Listing* uploaded = nullptr;
  int64_t items = 0, samples = 0;
};

// Sets each `Progress::covered` to the highest entry for which the items will be complete.
void choose_cutoffs(const Listings& all, Progress* progress, const Context& on) {
  ListItem* samples = on.allocate<ListItem>(all.samples);
  Batch<Listing> sampling(on);
  for (const Listing& job : all.jobs) sampling.add(job, job.samples);
  sampling.run([=] __device__(const Listing& job, int64_t i, Team) {
    const int64_t row = multiply_high(hash(hash(job.list.room) + i), job.shard.size);
    samples[job.first_sample + i] = job.item(job.entry_of(row));
  });
  sort_lists(samples, all.samples, on);

  const Listing* jobs = all.uploaded;
  for_each(all.jobs.size(), on, [=] __device__(int64_t t) {
    const Listing& job = jobs[t];
    const Queue& queue = job.shard.queue;
    const int64_t window_end = job.first_sorted + job.window;
    if (job.samples != 0) {
      progress[t].covered = samples[job.first_sample + kCutoffSample - 1].entry;
    } else if (job.refills) {
      progress[t].covered = last_with_score(INT64_MAX);
    } else if (window_end < end_of(queue)) {
      progress[t].covered = queue.heap[window_end - 1];
    } else {
      progress[t].covered = state_of(queue).bound;
    }
  });
}

// Returns the live entries of each shard in ascending order, each followed by its padding.
const ListItem* collect(const Listings& all, Batch<Listing>& each_item, const Progress* progress,
                        Tally* tallies, const Context& on) {
  ListItem* items = on.allocate<ListItem>(all.items);
  each_item.run([=] __device__(const Listing& job, int64_t i, Team) {
    ListItem& item = items[job.first_item + i] = job.padding();
    if (job.refills) return;
    const int64_t at = i < job.pushed ? i : job.first_sorted + i - job.pushed;
    const EvictionEntry entry = job.shard.queue.heap[at];
    if (is_live(job.shard, entry)) item = job.item(entry);
  });

  Batch<Listing> rows(on);
  for (const Listing& job : all.jobs) rows.add(job, job.refills ? job.shard.size : 0);
  rows.run([=] __device__(const Listing& job, int64_t row, Team) {
    const EvictionEntry cutoff = progress[job.number].covered;
    if (*job.shard.scores.at<int64_t>(row) > cutoff.score || cutoff < job.entry_of(row)) return;
    const int64_t at = take_ticket(&tallies[job.number].below_cutoff);
    if (at < job.items) items[job.first_item + at] = job.item(job.entry_of(row));
  });
  sort_lists(items, all.items, on);
  return items;
}

// Counts a shard's live and covered entries, and makes room for them in its queue. `before` numbers
// the distinct entries among its items.
__device__ void resize_queue(const Listing& job, const ListItem* items, const uint32_t* before,
                             Tally& tally, Progress& progress) {
  QueueState& state = state_of(job.shard.queue);
  const int64_t end = end_of(job.shard.queue);
  if (tally.below_cutoff > job.items) {  // the cutoff was too high, and some rows found no room
    progress.covered = {INT64_MIN, INT64_MIN};
    state = {end + 1, end, progress.covered};
    return;
  }
  const int64_t covered_items = first_that_fails(job.items, [&](int64_t i) {
    return !is_padding(items[i]) && !(progress.covered < items[i].entry);
  });
  tally.live = before[job.items] - before[0];
  tally.covered = before[covered_items] - before[0];
  if (job.refills) {
    const int64_t kept = smaller(tally.covered, end / 2);  // the other half is for pushes
    state = {0, end - kept, kept < tally.covered ? items[kept - 1].entry : progress.covered};
  } else {
    state.pushed = tally.live - tally.covered;
    state.first_sorted = job.first_sorted + job.window - tally.covered;
  }
}

}  // namespace

void list_lowest(const Shortlists& lists, const QueueLengths* lengths, EvictionEntry* entries,
                 int64_t* stamps, Progress* progress, const Context& on) {
  Listings all;
  Batch<Listing> each_item(on);
  for (size_t t = 0; t < lists.size(); ++t) {
    Listing& job = all.jobs.emplace_back(plan(lists[t], lengths[t]));
    job.number = t, job.first_item = all.items, job.first_sample = all.samples;
    all.items += job.items, all.samples += job.samples;
    each_item.add(job, job.items);
  }
  const Listing* jobs = all.uploaded = on.upload(all.jobs);
  Tally* tallies = on.zeros<Tally>(lists.size());
  choose_cutoffs(all, progress, on);
  const ListItem* items = collect(all, each_item, progress, tallies, on);

  uint32_t* before = allocate_flags(all.items, on);
  for_each(all.items, on, [=] __device__(int64_t i) {  // an entry may have been pushed twice
    const bool repeats =
        i != 0 && items[i - 1].list == items[i].list && !(items[i - 1].entry < items[i].entry);
    before[i] = !is_padding(items[i]) && !repeats;
  });
  count_flags(before, all.items, on);

  for_each(lists.size(), on, [=] __device__(int64_t t) {
    const Listing& job = jobs[t];
    resize_queue(job, items + job.first_item, before + job.first_item, tallies[t], progress[t]);
  });
  each_item.run([=] __device__(const Listing& job, int64_t i, Team) {
    const Tally& tally = tallies[job.number];
    const Shard& shard = job.shard;
    const int64_t k = before[job.first_item + i] - before[job.first_item];
    if (!was_set(before, job.first_item + i) || k >= tally.live) return;
    const EvictionEntry entry = items[job.first_item + i].entry;
    const int64_t at =
        k < tally.covered ? state_of(shard.queue).first_sorted + k : k - tally.covered;
    if (at < end_of(shard.queue)) shard.queue.heap[at] = entry;

    if (k >= smaller(tally.covered, job.list.room)) return;
    entries[job.list.first_entry + k] = entry;
    if (shard.stamps.row_bytes == 0) return;
    stamps[job.list.first_entry + k] = *shard.stamps.at<int32_t>(row_of_key(shard, entry.key));
  });
  for_each(lists.size(), on, [=] __device__(int64_t t) {
    const Shortlist& list = jobs[t].list;
    progress[t].queue = measure(jobs[t].shard.queue, list.horizon);
    progress[t].listed = smaller(tallies[t].covered, list.room);
    if (tallies[t].covered > list.room)
      progress[t].covered = entries[list.first_entry + list.room - 1];
    start_search(list, entries, progress[t]);
  });
  for (const Shortlist& list : lists) list.shard->queue.filled = true;
}

// The erased rows' entries stay at the front of their queues, as stale ones.
void erase_lowest(const Shortlists& lists, const EvictionEntry* entries,
                  const std::vector<int64_t>&, const std::vector<int64_t>& counts,
                  const Context& on) {
  std::vector<Erasure> erasures;
  for (size_t t = 0; t < lists.size(); ++t) {
    erasures.push_back({lists[t].shard, &entries[lists[t].first_entry].key, 2, counts[t]});
    lists[t].shard->queue.last_evicted = counts[t];
  }
  erase_stored(erasures, on);
}

}  // namespace dynemb::cuda
