// What lets the headers in this folder compile for both the host and a CUDA device.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define DYNEMB_INLINE __host__ __device__ inline
#else
#define DYNEMB_INLINE inline
#endif

namespace dynemb {

template <class To, class From>
DYNEMB_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// The high half of the 128-bit product.
DYNEMB_INLINE uint64_t multiply_high(uint64_t a, uint64_t b) {
#ifdef __CUDA_ARCH__
  return __umul64hi(a, b);
#else
  return static_cast<uint64_t>((static_cast<unsigned __int128>(a) * b) >> 64);
#endif
}

}  // namespace dynemb
