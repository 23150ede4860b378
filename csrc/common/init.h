// Initial rows, as a pure function of seed, key and column.
//
// Only correctly rounded operations are used, never a maths library, so that every instruction set
// gives the same bits. That also needs the compiler's fusing of multiply and add turned off.
#pragma once

#include <cmath>

#include "common/hash.h"

namespace dynemb {

// A value is `shift + scale * f(x)`, clamped to [low, high], for x uniform on centre +- radius.
// `f` is the identity, or for a bell curve the quantile function below.
struct Init {
  uint64_t seed;
  bool bell;
  float centre, radius, shift, scale, low, high;
};

// ln(x) for a positive normal x, to about 1e-7: the exponent plus an atanh series.
DYNEMB_INLINE float logarithm(float x) {
  const int32_t bits = bit_cast<int32_t>(x);
  const int32_t exponent = (bits - 0x3f3504f3) >> 23;  // leaves a mantissa in [sqrt(1/2), sqrt(2))
  const float mantissa = bit_cast<float>(bits - exponent * (1 << 23));
  const float r = (mantissa - 1.0f) / (mantissa + 1.0f);
  const float q = r * r;
  const float series = 2.0f + q * (0.66666667f + q * (0.4f + q * 0.28571429f));
  return static_cast<float>(exponent) * 0.69314718f + r * series;
}

// sqrt(-ln(1 - x^2)), with [0, 4] brought to [-1, 1].
DYNEMB_INLINE float tail_of(float x) {
  return 0.5f * sqrtf(fabsf(logarithm((1.0f - x) * (1.0f + x)))) - 1.0f;
}

// The z at which a standard normal has P(|Z| < z) = x, signed like x, for |x| < 1. The polynomial
// is a least-squares fit of z / x over t = tail_of(x), with relative error 6e-6.
DYNEMB_INLINE float normal_quantile(float x, float t) {
  float p = 0.054944065f;
  p = p * t - 0.0373145179f;
  p = p * t - 0.240986204f;
  p = p * t + 0.168550445f;
  p = p * t + 0.455010797f;
  p = p * t - 0.366446419f;
  p = p * t - 0.47968425f;
  p = p * t + 0.540682769f;
  p = p * t + 0.284412195f;
  p = p * t - 0.800517872f;
  p = p * t + 0.639400044f;
  p = p * t + 2.58351963f;
  return x * (p * t + 2.6286977f);
}

DYNEMB_INLINE float clamp(float x, float low, float high) {
  x = x < low ? low : x;
  return x > high ? high : x;
}

DYNEMB_INLINE uint64_t row_seed(const Init& init, int64_t key) {
  return hash(init.seed ^ hash(key));
}

template <bool kBell>
DYNEMB_INLINE float uniform_draw(const Init& init, uint64_t row_seed, uint32_t column) {
  constexpr float kBelowOne = 1.0f - 0x1p-24f;
  // An odd multiple of 2^-24: symmetric about 0, and never -1 or 1.
  const int32_t odd = (static_cast<int32_t>(column_bits(row_seed, column)) >> 7) | 1;
  const float x = init.centre + init.radius * (static_cast<float>(odd) * 0x1p-24f);
  return kBell ? clamp(x, -kBelowOne, kBelowOne) : x;
}

DYNEMB_INLINE float scaled(const Init& init, float x) {
  return clamp(init.shift + init.scale * x, init.low, init.high);
}

template <bool kBell>
DYNEMB_INLINE float initial_value(const Init& init, uint64_t row_seed, uint32_t column) {
  const float x = uniform_draw<kBell>(init, row_seed, column);
  return scaled(init, kBell ? normal_quantile(x, tail_of(x)) : x);
}

}  // namespace dynemb
