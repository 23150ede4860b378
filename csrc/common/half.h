// 16-bit floats, converted by arithmetic that vectorises on every instruction set.
#pragma once

#include <type_traits>

#include "common/portability.h"

namespace dynemb {

enum class Dtype { kFloat32, kBFloat16, kFloat16 };

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

constexpr uint32_t kMagnitude = 0x7fffffffU;
constexpr uint32_t kRebias = (127 - 15) << 23;      // between the exponents of float32 and float16
constexpr uint32_t kSmallestNormal16 = 0x38800000;  // 2^-14

DYNEMB_INLINE float to_float(float x) { return x; }

DYNEMB_INLINE float to_float(BFloat16 x) { return bit_cast<float>(static_cast<uint32_t>(x) << 16); }

DYNEMB_INLINE float to_float(Float16 x) {
  const uint32_t bits = static_cast<uint32_t>(x), size = bits & 0x7fffU;
  const uint32_t tiny = bit_cast<uint32_t>(static_cast<float>(static_cast<int>(size)) * 0x1p-24f);
  const uint32_t large = size >= 0x7c00U ? (size << 13) | 0x7f800000U : (size << 13) + kRebias;
  return bit_cast<float>((size < 0x400U ? tiny : large) | (bits & 0x8000U) << 16);
}

// Rounds to the nearest value, ties to even. A NaN stays a NaN.
template <class T>
DYNEMB_INLINE T round_to(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x), size = bits & kMagnitude;
  if constexpr (std::is_same_v<T, BFloat16>) {
    return static_cast<T>(x != x ? 0x7fc0U : (bits + 0x7fffU + ((bits >> 16) & 1)) >> 16);
  } else if constexpr (std::is_same_v<T, Float16>) {
    // Adding 2^23 leaves the nearest integer in the mantissa.
    const uint32_t tiny = bit_cast<uint32_t>(bit_cast<float>(size) * 0x1p24f + 0x1p23f) & 0x7ffU;
    const uint32_t normal = (size - kRebias + 0xfffU + ((size >> 13) & 1)) >> 13;
    const uint32_t finite = size < kSmallestNormal16 ? tiny : normal < 0x7c00U ? normal : 0x7c00U;
    return static_cast<T>((x != x ? 0x7e00U : finite) | ((bits >> 16) & 0x8000U));
  } else {
    return x;
  }
}

// Rounds up with a probability equal to the distance from the value below, so that updates smaller
// than the type's spacing add up on average. `noise` is 32 random bits.
template <class T>
DYNEMB_INLINE T round_stochastically(float x, uint32_t noise) {
  constexpr int kDropped = std::is_same_v<T, BFloat16> ? 16 : 13;
  const uint32_t bits = bit_cast<uint32_t>(x), size = bits & kMagnitude;
  uint32_t rounded = (size + (noise >> (32 - kDropped))) >> kDropped << kDropped;
  if constexpr (std::is_same_v<T, Float16>) {  // its subnormals are evenly spaced
    const float units = bit_cast<float>(size < kSmallestNormal16 ? size : 0) * 0x1p24f;
    const float below = static_cast<float>(static_cast<int>(units));
    const bool up = static_cast<float>(static_cast<int>(noise >> 8)) * 0x1p-24f < units - below;
    const uint32_t tiny = bit_cast<uint32_t>((below + (up ? 1.0f : 0.0f)) * 0x1p-24f);
    rounded = size < kSmallestNormal16 ? tiny : rounded;
  }
  return round_to<T>(x != x ? x : bit_cast<float>(rounded | (bits & ~kMagnitude)));
}

}  // namespace dynemb
