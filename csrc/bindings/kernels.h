// The Python face of the kernels, which is the same for both back ends. Memory arrives as
// addresses, so that no torch header is needed and one build serves every torch version.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <tuple>
#include <type_traits>

// Calls X(name) for each kernel. cpu/kernels.h describes them.
// clang-format off
#define DYNEMB_KERNELS(X)                                                           \
  X(owners) X(find) X(reindex) X(insert) X(erase) X(gather) X(scatter)              \
  X(find_in_shards) X(read_records) X(write_records) X(erase_from_shards)           \
  X(forget_rows) X(set_scores) X(rescore) X(measure_queues) X(list_lowest)          \
  X(erase_lowest) X(propose_pivots) X(count_at_pivots) X(narrow_search)             \
  X(count_admissions) X(admit) X(promote) X(pack_row_squares) X(mean_row_squares)   \
  X(check_offsets) X(dedup_and_route) X(pool) X(accumulate) X(weight_gradients)     \
  X(rebuild_slot_map) X(copy_local_rows) X(serve_rows) X(point_at_rows)             \
  X(split_bags) X(pool_parts) X(accumulate_parts) X(copy_segments) X(sum_rows)      \
  X(route_gradients) X(list_gradients) X(pack_gradients) X(merge_gradients)         \
  X(sum_squares) X(count_zeros) X(count_keys) X(update)
// clang-format on

namespace dynemb {

namespace nb = nanobind;

// How a kernel's parameter is passed from Python: a pointer as an integer, the rest as it is.
template <class T, class = void>
struct Parameter {
  using Passed = T;
  static T convert(T value) { return value; }
};

template <class T>
struct Parameter<T*> {
  using Passed = uintptr_t;
  static T* convert(uintptr_t address) { return reinterpret_cast<T*>(address); }
};

template <class T>
struct Parameter<const std::vector<T*>&, std::enable_if_t<std::is_arithmetic_v<T>>> {
  using Passed = const std::vector<uintptr_t>&;
  static std::vector<T*> convert(Passed addresses) {
    std::vector<T*> pointers;
    for (uintptr_t address : addresses) pointers.push_back(reinterpret_cast<T*>(address));
    return pointers;
  }
};

// A kernel runs without the GIL. Python always ends its arguments with `Where` it is to run, also
// for a kernel that has no use for that, such as a serial one for the number of threads.
template <class Where, class Result, class... Args>
void def_kernel(nb::module_& m, const char* name, Result (*kernel)(Args...)) {
  using Last = std::tuple_element_t<sizeof...(Args) - 1, std::tuple<Args...>>;
  const auto call = [kernel](typename Parameter<Args>::Passed... args) {
    return kernel(Parameter<Args>::convert(args)...);
  };
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  if constexpr (std::is_same_v<Last, Where>) {
    m.def(name, call, without_gil);
  } else {
    m.def(
        name, [call](typename Parameter<Args>::Passed... args, Where) { return call(args...); },
        without_gil);
  }
}

}  // namespace dynemb
