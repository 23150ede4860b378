// One thread's part of a row: 16 stored bytes at a time, which it loads and stores as one.
#pragma once

#include "common/half.h"
#include "cuda/launch.h"

namespace dynemb::cuda {

template <class Element>
constexpr int kChunk = 16 / sizeof(Element);

template <class T, int N>
struct Chunk {
  T at[N];
};

struct alignas(16) Vector {
  uint32_t words[4];
};

// A chunk as memory holds it. Taking 16-bit values apart would wait for the load, so that is left
// until they are used.
template <class T, int N>
struct Packed {
  static constexpr int kInWord = 4 / sizeof(T), kInVector = 4 * kInWord;
  using Bits = std::conditional_t<kInWord == 1, uint32_t, uint16_t>;
  Vector vectors[N / kInVector] = {};

  __device__ __forceinline__ T operator[](int k) const {
    const uint32_t word = vectors[k / kInVector].words[k % kInVector / kInWord];
    return bit_cast<T>(static_cast<Bits>(word >> 16 * (k % kInWord)));
  }

  // Once for each k.
  __device__ __forceinline__ void set(int k, T value) {
    uint32_t& word = vectors[k / kInVector].words[k % kInVector / kInWord];
    word |= uint32_t{bit_cast<Bits>(value)} << 16 * (k % kInWord);
  }
};

// nvcc would merge a plain assignment with the stores of a row that is not aligned, and split it.
__device__ __forceinline__ void store_vector(Vector* to, const Vector& vector) {
#ifdef __CUDA_ARCH__
  const uint32_t* words = vector.words;
  __stwb(reinterpret_cast<uint4*>(to), make_uint4(words[0], words[1], words[2], words[3]));
#else
  *to = vector;
#endif
}

// One thread's N columns of a row, from `first` on. The row may end before they do.
template <int N>
struct Columns {
  using Floats = Chunk<float, N>;
  int first, count;

  // Rows in messages, and those of some widths, are not aligned. They go element by element.
  __device__ bool is_vector(const void* at) const {
    return count == N && reinterpret_cast<uintptr_t>(at) % 16 == 0;
  }

  // A null row, and columns past the end, read as 0.
  template <class T>
  __device__ __forceinline__ Packed<T, N> fetch(const T* row) const {
    Packed<T, N> packed;
    if (row == nullptr) return packed;
    if (is_vector(row + first)) return *reinterpret_cast<const Packed<T, N>*>(row + first);
#pragma unroll
    for (int k = 0; k < N; ++k) {
      if (k < count) packed.set(k, row[first + k]);
    }
    return packed;
  }

  template <class T>
  __device__ __forceinline__ void put(T* row, const Packed<T, N>& packed) const {
    if (is_vector(row + first)) {
#pragma unroll
      for (int v = 0; v < N / kChunk<T>; ++v) {
        store_vector(reinterpret_cast<Vector*>(row + first) + v, packed.vectors[v]);
      }
      return;
    }
#pragma unroll
    for (int k = 0; k < N; ++k) {
      if (k < count) row[first + k] = packed[k];
    }
  }

  template <class T>
  __device__ __forceinline__ void put(T* row, const Chunk<T, N>& chunk) const {
    Packed<T, N> packed;
#pragma unroll
    for (int k = 0; k < N; ++k) packed.set(k, chunk.at[k]);
    put(row, packed);
  }

  // The chunk whose k-th element is value(k).
  template <class Value>
  __device__ __forceinline__ auto make(const Value& value) const {
    Chunk<decltype(value(0)), N> chunk;
#pragma unroll
    for (int k = 0; k < N; ++k) chunk.at[k] = value(k);
    return chunk;
  }

  template <class T>
  __device__ __forceinline__ Floats load(const T* row) const {
    const Packed<T, N> packed = fetch(row);
    return make([&](int k) { return to_float(packed[k]); });
  }

  template <class T>
  __device__ __forceinline__ void store(T* row, const Floats& values) const {
    put(row, make([&](int k) { return round_to<T>(values.at[k]); }));
  }
};

// One chunk of a row of `Element`.
template <class Element>
__device__ __forceinline__ Columns<kChunk<Element>> chunk_at(int64_t chunk, int64_t dim) {
  const int64_t first = chunk * kChunk<Element>;
  return {static_cast<int>(first), static_cast<int>(smaller(dim - first, kChunk<Element>))};
}

// Calls f(columns) for each of this thread's chunks of a row of `Element`.
template <class Element, class F>
__device__ __forceinline__ void for_columns(int64_t dim, Team team, const F& f) {
  constexpr int N = kChunk<Element>;
  const int width = static_cast<int>(dim);
  for (int first = team.lane * N; first < width; first += team.size * N) {
    f(Columns<N>{first, width - first < N ? width - first : N});
  }
}

}  // namespace dynemb::cuda
