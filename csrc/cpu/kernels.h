// The CPU kernels. None allocates table memory or checks for room: the caller reserves first.
#pragma once

#include <utility>
#include <vector>

#include "common/bags.h"
#include "common/batch.h"
#include "common/optimizers.h"
#include "common/policies.h"
#include "common/shard_list.h"
#include "common/shortlist.h"

namespace dynemb::cpu {

// ---- shard.cpp: one shard, by key ----

void advise_huge_pages(void* memory, int64_t bytes);
void owners(const int64_t* keys, int64_t n, int world, int64_t* out, int threads);
void find(const Shard& shard, const int64_t* keys, int64_t n, int64_t* rows, int threads);
// Fills an empty index from the stored keys.
void reindex(Shard& shard);
// Gives each key's row, marked as changed. The caller must fill the weights of new ones, and set
// their scores.
void insert(Shard& shard, const int64_t* keys, int64_t n, int64_t* rows);
void erase(Shard& shard, const int64_t* keys, int64_t n);
// Each row changes places with its other, in all fields. No row is named twice.
void swap_rows(Shard& shard, const int64_t* rows, const int64_t* others, int64_t n);
void gather(const Pages& pages, const int64_t* rows, int64_t n, char* out, int threads);
// Of several values for one row, the first wins.
void scatter(const Pages& pages, const int64_t* rows, int64_t n, const char* values);

// ---- shard_list.cpp: several shards, of which shard t has the next counts[t] distinct keys ----

// Searches for key i in shards[places[i]].
void find_in_shards(const std::vector<Shard*>& shards, const int64_t* places, const int64_t* keys,
                    int64_t n, Found* found, int threads);
// An absent key gives its initial value and fresh state.
void read_records(const std::vector<Shard*>& shards, const std::vector<int64_t>& counts,
                  const int64_t* keys, const std::vector<float*>& weights,
                  const std::vector<float*>& states, int threads);
// Shard t lacks inserts[t] of its keys. Where states[t] is null, only those get state: fresh one.
void write_records(const std::vector<Shard*>& shards, const std::vector<int64_t>& counts,
                   const std::vector<int64_t>& inserts, const int64_t* keys,
                   const std::vector<float*>& weights, const std::vector<float*>& states,
                   const int64_t* scores, const std::vector<int64_t>& times, int threads);
// The shards must have the keys.
void erase_from_shards(const std::vector<Shard*>& shards, const std::vector<int64_t>& counts,
                       const int64_t* keys);
void forget_rows(const Sets& sets);

// ---- eviction.cpp: the rows with the lowest scores ----

void set_scores(Shard& shard, const int64_t* rows, const int64_t* scores, int64_t n);
// Scores the rows that an update has just reached through a counted use.
void rescore(const std::vector<Scoring>& scorings, int threads);
// Fills in what `list_lowest` needs on the host. On the CPU that is nothing.
void measure_queues(const std::vector<Shard*>& shards, const std::vector<int64_t>& horizons,
                    QueueLengths* lengths);
// Lists each shard's lowest rows, and their stamps if it has any. `lengths` is host memory. No
// other kernel may use the shards until `erase_lowest` has run.
void list_lowest(const Shortlists& lists, const QueueLengths* lengths, EvictionEntry* entries,
                 int64_t* stamps, Progress* progress, int threads);
// Erases the first counts[i] rows of each list, of the listed[i] that it has.
void erase_lowest(const Shortlists& lists, const EvictionEntry* entries,
                  const std::vector<int64_t>& listed, const std::vector<int64_t>& counts,
                  int threads);

// ---- pivots.cpp: a round of the search, with an all-reduce after each of the first two ----

void propose_pivots(const Shortlists& lists, const EvictionEntry* entries, const Progress* progress,
                    int rank, int world, int round, Pivot* pivots);
void count_at_pivots(const Shortlists& lists, const EvictionEntry* entries,
                     const Progress* progress, const Pivot* pivots, int64_t* counts);
void narrow_search(const Shortlists& lists, const EvictionEntry* entries, const Pivot* pivots,
                   const int64_t* totals, Progress* progress);

// ---- admission.cpp, tiers.cpp and row_squares.cpp: all follow `count_keys` ----

// Adds what `admit` would do to counts[tables[i]], and changes nothing else.
void count_admissions(const std::vector<Admission>& admissions, const std::vector<int64_t>& tables,
                      KeyCounts* counts, int threads);
// Counts the uses of new keys, and makes those of the refused ones uncounted. It takes two of the
// numbers that `count_admissions` has given.
void admit(const std::vector<Admission>& admissions, const std::vector<int64_t>& first_refused,
           const std::vector<int64_t>& admitted_later, int threads);
// Counts the uses of updated rows, and swaps hot host rows for cold device rows. It adds the number
// of swaps to *moves[i], unless that is null.
void promote(const std::vector<Promotion>& promotions, const std::vector<int64_t*>& moves,
             int threads);
// Writes each slot's squared gradient over this part's columns, once for each part. `starts` is
// [sets, world]: where a set's slots begin in the message, or -1 for a rank without a part.
void pack_row_squares(const Sets& sets, const std::vector<Update>& updates, int world,
                      const int64_t* starts, float* message, int threads);
// Turns the parts' squares into means over all dims[i] columns, for the slots of one set after
// another.
void mean_row_squares(const Sets& sets, const std::vector<int64_t>& dims, int world,
                      const int64_t* starts, const float* message, float* means);

// ---- dedup_and_route.cpp: all of a lookup before anything is sent ----

// `check_offsets`, and if all are good `assign`; `borrow` for each set that is not its own parent,
// if there are `parents`; `locate`, if `locating`; and `route_keys`, if there are other ranks.
// They are one call, and leave one `DedupReport`, so that a GPU is waited for once.
void dedup_and_route(Features& features, int32_t* scratch, const Sets& sets, const Sets& parents,
                     bool locating, int world, int64_t* report, int32_t* order, int64_t* keys,
                     int threads);

// ---- assign.cpp, pool.cpp and accumulate.cpp: ids to slots, slots to outputs, and back ----

// The first feature with a bad offset and that offset's position, or (-1, -1).
std::pair<int64_t, int64_t> check_offsets(const Features& features);
void assign(Features& features, int32_t* scratch, int threads);
void pool(const Features& features, const std::vector<float*>& outputs, int threads);
// Adds grads[i] to targets[i], unless it is null. A target other than the feature's own set gets
// slots for the keys first.
void accumulate(const Features& features, const std::vector<const float*>& grads,
                const Sets& targets, int threads);
// Leaves the entries of padding, and of ids in no bag, as they are.
void weight_gradients(const Features& features, int64_t job, const float* grad, float* out,
                      int threads);

// ---- bags.cpp: pooling on the owner ----

// Sorts each feature's ids by owner, keeping their order, and leaves out padding and ids in no bag.
// `counts` is [world, tables], and gets the sums of `handshake_count`. `failed` gets whether an
// offset is bad, and if so the other results mean nothing.
void split_bags(const Features& features, const Split* splits, int world, int64_t tables,
                int64_t* counts, int64_t* failed, int threads);
// `pool` and `accumulate` for parts of the features. There is a target for each feature.
void pool_parts(const Features& features, const Part* parts, int64_t n, int threads);
void accumulate_parts(const Features& features, const Part* parts, int64_t n, const Sets& targets,
                      int threads);
void copy_segments(const SegmentCopy* copies, int64_t n, int threads);
// Adds each sum's terms in order, and then divides.
void sum_rows(const RowSum* sums, int64_t n, const float* const* terms, int threads);

// ---- fetch.cpp and gradients.cpp: messages between ranks ----
//
// A message holds one segment for each rank and set, in that order. `counts` is [world, sets],
// and `order` lists the slots of all segments.

// Fills an empty map from the slots' keys.
void rebuild_slot_map(WorkingSet& set);
// Points new slots at the rows that `parent` has already. Returns the last parent slot used.
int64_t borrow(WorkingSet& set, const WorkingSet& parent);
// Lists the slots not yet routed whose rows other ranks own, and their keys.
void route_keys(const Sets& sets, int world, int64_t* counts, int32_t* order, int64_t* keys);
// Lists the touched slots by owner, leaving out this rank's own of set t if keep_own[t]. `report`
// gets their number, and then `counts`.
void route_gradients(const Sets& sets, const std::vector<bool>& keep_own, int world,
                     int64_t* report, int32_t* order);
// The same for all touched slots, by the one of `replicas` that sums their key.
void list_gradients(const Sets& sets, int replicas, int64_t* report, int32_t* order);
// Searches the shard for the slots not yet located that this rank owns. Returns how many of each
// set are absent. `copy_local_rows` gives those their initial values, in one buffer.
std::vector<int64_t> locate(const Sets& sets, int threads);
// With `evaluating`, tables that have `zeros_if_missing` give zeros, here and in `serve_rows`.
void copy_local_rows(const Sets& sets, const std::vector<int64_t>& copies, bool evaluating,
                     float* buffer, int threads);
// Writes the stored or initial row of each key.
void serve_rows(const std::vector<Shard*>& shards, bool evaluating, int world,
                const int64_t* counts, const int64_t* keys, float* rows, int threads);
// Points the listed slots at a message of rows, in which segment i starts at word starts[i].
void point_at_rows(const Sets& sets, int world, const int64_t* starts, const int64_t* counts,
                   const int32_t* order, const float* rows);
// Moves gradients into a message, leaving their slots untouched. Segment i takes counts[i] slots
// from order[starts[i]].
void pack_gradients(const Sets& sets, const std::vector<bool>& bfloat16, int world,
                    const int64_t* starts, const int64_t* counts, const int32_t* order,
                    char* message, int threads);
// Adds a message's gradients by key, in rank order.
void merge_gradients(const Sets& sets, const std::vector<bool>& bfloat16, int world,
                     const int64_t* counts, const char* message, int threads);

// ---- update.cpp: the optimizer step ----

// For each set, over the gradient of its touched slots.
void sum_squares(const Sets& sets, double* squares, int threads);
std::vector<int64_t> count_zeros(const Sets& sets, int threads);
// Searches for the touched keys that have not been searched for, and counts each set's keys.
void count_keys(const Sets& sets, KeyCounts* counts, int threads);
// Inserts the new keys, of which set t has inserts[t], and updates every touched row.
void update(const Sets& sets, const std::vector<Update>& updates,
            const std::vector<int64_t>& inserts, int threads);

}  // namespace dynemb::cpu
