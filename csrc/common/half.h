// 16-bit floats, converted by integer arithmetic that vectorises on every instruction set.
#pragma once

#include "common/portability.h"

namespace dynemb {

struct BFloat16 {
  uint16_t bits;
};

DYNEMB_INLINE float to_float(float x) { return x; }
DYNEMB_INLINE float to_float(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

// Rounds to the nearest value, ties to even. A NaN stays a NaN.
DYNEMB_INLINE BFloat16 to_bfloat16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  const uint32_t rounded = (bits + 0x7fffU + ((bits >> 16) & 1)) >> 16;
  return {static_cast<uint16_t>(x != x ? 0x7fc0U : rounded)};
}

}  // namespace dynemb
