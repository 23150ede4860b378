// A row of a constant width that stays in registers, for the inner loops of plain bags.
#pragma once

#include "cpu/launch.h"
#include "cpu/rows.h"

namespace dynemb::cpu {

template <class Dim>
constexpr bool kCanHold = !std::is_same_v<Dim, int64_t>;

template <int64_t kDim>
class HeldRow {
 public:
  void add(const float* row) {
    each_part([&](Floats& part, int64_t c) { part += *reinterpret_cast<const Floats*>(row + c); });
  }

  void load(const float* row) {
    each_part([&](Floats& part, int64_t c) { part = *reinterpret_cast<const Floats*>(row + c); });
  }

  void scale(float factor) {
    each_part([&](Floats& part, int64_t) { part *= factor; });
  }

  void store(float* row) {
    each_part([&](Floats& part, int64_t c) { *reinterpret_cast<Floats*>(row + c) = part; });
  }

  // Adds this to the bits of `sum` that are in `keep`.
  void add_to(float* sum, uint32_t keep) {
    each_part([&](Floats& part, int64_t c) {
      const Words kept = *reinterpret_cast<const Words*>(sum + c) & keep;
      *reinterpret_cast<Floats*>(sum + c) = reinterpret_cast<Floats>(kept) + part;
    });
  }

 private:
  typedef uint32_t Words __attribute__((vector_size(sizeof(Floats)), aligned(4)));
  static constexpr int64_t kParts = kDim / kFloats;

  template <class F>
  void each_part(const F& f) {
#pragma GCC unroll 16
    for (int64_t i = 0; i < kParts; ++i) f(parts_[i], i * kFloats);
  }

  Floats parts_[kParts] = {};
};

}  // namespace dynemb::cpu
