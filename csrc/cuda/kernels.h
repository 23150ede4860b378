// The CUDA twins of the kernels that cpu/kernels.h describes. They give the same slots and rows,
// and but for the order of long sums the same bits.
//
// `counts` and `starts` are host memory, and all other arrays are the device's. Work goes on the
// context's stream. A kernel that waits for it says so, and how often.
#pragma once

#include <utility>
#include <vector>

#include "common/bags.h"
#include "common/batch.h"
#include "common/optimizers.h"
#include "common/policies.h"
#include "common/shard_list.h"
#include "common/shortlist.h"
#include "cuda/context.h"

namespace dynemb::cuda {

// ---- shard.cu ----

void owners(const int64_t* keys, int64_t n, int world, int64_t* out, const Context& on);
void find(const Shard& shard, const int64_t* keys, int64_t n, int64_t* rows, const Context& on);
void reindex(Shard& shard, const Context& on);
// Each of these two waits once.
void insert(Shard& shard, const int64_t* keys, int64_t n, int64_t* rows, const Context& on);
void erase(Shard& shard, const int64_t* keys, int64_t n, const Context& on);
void gather(const Pages& pages, const int64_t* rows, int64_t n, char* out, const Context& on);
void scatter(const Pages& pages, const int64_t* rows, int64_t n, const char* values,
             const Context& on);

// ---- shard_list.cu ----

void find_in_shards(const std::vector<Shard*>& shards, const int64_t* places, const int64_t* keys,
                    int64_t n, Found* found, const Context& on);
void read_records(const std::vector<Shard*>& shards, const std::vector<int64_t>& counts,
                  const int64_t* keys, const std::vector<float*>& weights,
                  const std::vector<float*>& states, const Context& on);
void write_records(const std::vector<Shard*>& shards, const std::vector<int64_t>& counts,
                   const std::vector<int64_t>& inserts, const int64_t* keys,
                   const std::vector<float*>& weights, const std::vector<float*>& states,
                   const int64_t* scores, const std::vector<int64_t>& times, const Context& on);
void erase_from_shards(const std::vector<Shard*>& shards, const std::vector<int64_t>& counts,
                       const int64_t* keys, const Context& on);
void forget_rows(const Sets& sets, const Context& on);

// ---- scores.cu, shortlist.cu and pivots.cu ----

void set_scores(Shard& shard, const int64_t* rows, const int64_t* scores, int64_t n,
                const Context& on);
void rescore(const std::vector<Scoring>& scorings, const Context& on);
void measure_queues(const std::vector<Shard*>& shards, const std::vector<int64_t>& horizons,
                    QueueLengths* lengths, const Context& on);
void list_lowest(const Shortlists& lists, const QueueLengths* lengths, EvictionEntry* entries,
                 int64_t* stamps, Progress* progress, const Context& on);
void erase_lowest(const Shortlists& lists, const EvictionEntry* entries,
                  const std::vector<int64_t>& listed, const std::vector<int64_t>& counts,
                  const Context& on);
void propose_pivots(const Shortlists& lists, const EvictionEntry* entries, const Progress* progress,
                    int rank, int world, int round, Pivot* pivots, const Context& on);
void count_at_pivots(const Shortlists& lists, const EvictionEntry* entries,
                     const Progress* progress, const Pivot* pivots, int64_t* counts,
                     const Context& on);
void narrow_search(const Shortlists& lists, const EvictionEntry* entries, const Pivot* pivots,
                   const int64_t* totals, Progress* progress, const Context& on);

// ---- admission.cu, tiers.cu and row_squares.cu ----

void count_admissions(const std::vector<Admission>& admissions, const std::vector<int64_t>& tables,
                      KeyCounts* counts, const Context& on);
void admit(const std::vector<Admission>& admissions, const std::vector<int64_t>& first_refused,
           const std::vector<int64_t>& admitted_later, const Context& on);
void promote(const std::vector<Promotion>& promotions, const std::vector<int64_t*>& moves,
             const Context& on);
void pack_row_squares(const Sets& sets, const std::vector<Update>& updates, int world,
                      const int64_t* starts, float* message, const Context& on);
void mean_row_squares(const Sets& sets, const std::vector<int64_t>& dims, int world,
                      const int64_t* starts, const float* message, float* means, const Context& on);

// ---- dedup_and_route.cu: `check_offsets` waits once ----

std::pair<int64_t, int64_t> check_offsets(const Features& features, const Context& on);
void dedup_and_route(Features& features, int32_t* scratch, const Sets& sets, const Sets& parents,
                     bool locating, int world, int64_t* report, int32_t* order, int64_t* keys,
                     const Context& on);

// ---- pool.cu, and accumulate.cu with segmented_sum.cu ----

void pool(const Features& features, const std::vector<float*>& outputs, const Context& on);
void weight_gradients(const Features& features, int64_t job, const float* grad, float* out,
                      const Context& on);
void accumulate(const Features& features, const std::vector<const float*>& grads,
                const Sets& targets, const Context& on);

// ---- bags.cu: the arrays of structs and `terms` are host memory, and `counts` is the device's
// ----

void split_bags(const Features& features, const Split* splits, int world, int64_t tables,
                int64_t* counts, int64_t* failed, const Context& on);
void pool_parts(const Features& features, const Part* parts, int64_t n, const Context& on);
void accumulate_parts(const Features& features, const Part* parts, int64_t n, const Sets& targets,
                      const Context& on);
void copy_segments(const SegmentCopy* copies, int64_t n, const Context& on);
void sum_rows(const RowSum* sums, int64_t n, const float* const* terms, const Context& on);

// ---- slots.cu and fetch.cu ----

void rebuild_slot_map(WorkingSet& set, const Context& on);
void copy_local_rows(const Sets& sets, const std::vector<int64_t>& copies, bool evaluating,
                     float* buffer, const Context& on);
void serve_rows(const std::vector<Shard*>& shards, bool evaluating, int world,
                const int64_t* counts, const int64_t* keys, float* rows, const Context& on);
void point_at_rows(const Sets& sets, int world, const int64_t* starts, const int64_t* counts,
                   const int32_t* order, const float* rows, const Context& on);

// ---- routing.cu and gradients.cu: `merge_gradients` waits once ----

void route_gradients(const Sets& sets, const std::vector<bool>& keep_own, int world,
                     int64_t* report, int32_t* order, const Context& on);
void list_gradients(const Sets& sets, int replicas, int64_t* report, int32_t* order,
                    const Context& on);
void pack_gradients(const Sets& sets, const std::vector<bool>& bfloat16, int world,
                    const int64_t* starts, const int64_t* counts, const int32_t* order,
                    char* message, const Context& on);
void merge_gradients(const Sets& sets, const std::vector<bool>& bfloat16, int world,
                     const int64_t* counts, const char* message, const Context& on);

// ---- norms.cu and update.cu: all but `sum_squares` wait once ----

void sum_squares(const Sets& sets, double* squares, const Context& on);
std::vector<int64_t> count_zeros(const Sets& sets, const Context& on);
void count_keys(const Sets& sets, KeyCounts* counts, const Context& on);
void update(const Sets& sets, const std::vector<Update>& updates,
            const std::vector<int64_t>& inserts, const Context& on);

}  // namespace dynemb::cuda
