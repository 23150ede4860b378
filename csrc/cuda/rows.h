// Operations on one row. A team works on it, and each thread on chunks of 16 stored bytes.
#pragma once

#include "common/working_set.h"
#include "cuda/launch.h"

namespace dynemb::cuda {

// How many rows a thread asks for before it uses the first, to hide the latency of memory.
constexpr int kAtOnce = 4;

template <class Element>
constexpr int kChunk = 16 / sizeof(Element);

template <class T, int N>
struct alignas(16) Chunk {
  T at[N];
};

// The size of a team for rows of that width and type.
inline int team_for_rows(int64_t dim, Dtype dtype = Dtype::kFloat32) {
  return team_for(divide_up(dim, dtype == Dtype::kFloat32 ? kChunk<float> : kChunk<Float16>));
}

// Calls f(Element{}), where `Element` is the type that `dtype` names.
template <class F>
__device__ __forceinline__ void with_element(Dtype dtype, const F& f) {
  if (dtype == Dtype::kFloat32) {
    f(float{});
  } else if (dtype == Dtype::kBFloat16) {
    f(BFloat16{});
  } else {
    f(Float16{});
  }
}

// A batch with one launch for each type of row. A kernel for all three would need the registers of
// the 16-bit types, whose chunks are twice as long, and leave room for fewer threads.
template <class Job>
class TypedBatch {
 public:
  explicit TypedBatch(const Context& on) : batches_(3, Batch<Job>(on)) {}

  void add(const Job& job, int64_t items, int64_t dim, Dtype dtype) {
    of(dtype).add(job, items, team_for_rows(dim, dtype));
  }

  void prepare() {
    for (Batch<Job>& batch : batches_) batch.prepare();
  }

  template <template <class Element> class Body>
  void run() {
    of(Dtype::kFloat32).run(Body<float>{});
    of(Dtype::kBFloat16).run(Body<BFloat16>{});
    of(Dtype::kFloat16).run(Body<Float16>{});
  }

 private:
  Batch<Job>& of(Dtype dtype) { return batches_[static_cast<int>(dtype)]; }

  std::vector<Batch<Job>> batches_;
};

// One thread's N columns of a row, from `first` on. The row may end before they do.
template <int N>
struct Columns {
  using Floats = Chunk<float, N>;
  int first, count;

  // Rows in messages, and those of some widths, are not aligned. They go element by element.
  __device__ bool is_vector(const void* at) const {
    return count == N && reinterpret_cast<uintptr_t>(at) % 16 == 0;
  }

  // Columns past the end read as 0.
  template <class T>
  __device__ __forceinline__ Chunk<T, N> fetch(const T* row) const {
    if (is_vector(row + first)) return *reinterpret_cast<const Chunk<T, N>*>(row + first);
    Chunk<T, N> chunk;
#pragma unroll
    for (int k = 0; k < N; ++k) chunk.at[k] = k < count ? row[first + k] : T{};
    return chunk;
  }

  template <class T>
  __device__ __forceinline__ void put(T* row, const Chunk<T, N>& chunk) const {
    if (is_vector(row + first)) {
      *reinterpret_cast<Chunk<T, N>*>(row + first) = chunk;
      return;
    }
#pragma unroll
    for (int k = 0; k < N; ++k) {
      if (k < count) row[first + k] = chunk.at[k];
    }
  }

  // The chunk whose k-th element is value(k).
  template <class Value>
  __device__ __forceinline__ auto make(const Value& value) const {
    Chunk<decltype(value(0)), N> chunk;
#pragma unroll
    for (int k = 0; k < N; ++k) chunk.at[k] = value(k);
    return chunk;
  }

  // A null row reads as zeros.
  template <class T>
  __device__ __forceinline__ Floats load(const T* row) const {
    const Chunk<T, N> chunk = row == nullptr ? Chunk<T, N>{} : fetch(row);
    return make([&](int k) { return to_float(chunk.at[k]); });
  }

  template <class T>
  __device__ __forceinline__ void store(T* row, const Floats& values) const {
    put(row, make([&](int k) { return round_to<T>(values.at[k]); }));
  }
};

// Calls f(columns) for each of this thread's chunks of a row of `Element`.
template <class Element, class F>
__device__ __forceinline__ void for_columns(int64_t dim, Team team, const F& f) {
  constexpr int N = kChunk<Element>;
  const int width = static_cast<int>(dim);
  for (int first = team.lane * N; first < width; first += team.size * N) {
    f(Columns<N>{first, width - first < N ? width - first : N});
  }
}

// Writes the key's stored row, or if there is none its first row, or with `zeros` those.
__device__ inline void write_row(const Shard& shard, int64_t key, int64_t row, bool zeros, void* to,
                                 Team team) {
  with_element(shard.dtype, [&](auto element) {
    using Element = decltype(element);
    Element* out = static_cast<Element*>(to);
    const Element* stored = row == kAbsent ? nullptr : shard.weights.at<Element>(row);
    const Init init = shard.init;
    const uint64_t seed = row_seed(init, key);
    for_columns<Element>(shard.dim, team, [&](auto columns) {
      if (stored != nullptr) return columns.put(out, columns.fetch(stored));
      columns.store(out, columns.make([&](int k) {
        const uint32_t column = shard.first_column + columns.first + k;
        if (zeros) return 0.0f;
        return init.bell ? initial_value<true>(init, seed, column)
                         : initial_value<false>(init, seed, column);
      }));
    });
  });
}

// Fills everything of a new row but its weights.
__device__ inline void initialise_state(const Shard& shard, int64_t row, Team team) {
  for_columns<float>(shard.state.row_bytes / 4, team, [&](auto columns) {
    columns.put(shard.state.at<float>(row), columns.make([&](int) { return shard.initial_state; }));
  });
  if (team.lane == 0) shard.initialise_marks(row);
}

// Notes the uses that a team has just added to a slot's gradient, having read `uses` before.
__device__ inline void note_uses(const WorkingSet& set, int64_t slot, int64_t uses,
                                 int64_t counted_uses, int64_t score) {
  set.uses[slot] = larger(uses, 1) + counted_uses;
  if (set.scores) set.scores[slot] = uses ? larger(set.scores[slot], score) : score;
}

}  // namespace dynemb::cuda
