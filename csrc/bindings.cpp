// The Python face of the kernels. Memory arrives as addresses, so that no torch header is needed
// and one build serves every torch version. Kernels run without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <type_traits>

#include "cpu/kernels.h"
#include "cpu/launch.h"

namespace nb = nanobind;
using namespace dynemb;

namespace {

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

template <class Result, class... Args>
void def_kernel(nb::module_& m, const char* name, Result (*kernel)(Args...)) {
  m.def(
      name,
      [kernel](typename Parameter<Args>::Passed... args) {
        return kernel(Parameter<Args>::convert(args)...);
      },
      nb::call_guard<nb::gil_scoped_release>());
}

template <class Class, class T>
void def_address(nb::class_<Class>& cls, const char* name, T* Class::* field) {
  cls.def_prop_rw(
      name, [field](const Class& self) { return reinterpret_cast<uintptr_t>(self.*field); },
      [field](Class& self, uintptr_t address) { self.*field = reinterpret_cast<T*>(address); });
}

void bind_options(nb::module_& m) {
  nb::enum_<cpu::InstructionSet>(m, "InstructionSet")
      .value("portable", cpu::InstructionSet::kPortable)
      .value("avx2", cpu::InstructionSet::kAvx2)
      .value("avx512", cpu::InstructionSet::kAvx512);
  m.def("best_instruction_set", cpu::best_instruction_set);
  m.def("instruction_set", [] { return cpu::instruction_set; });
  m.def("use_instruction_set", [](cpu::InstructionSet set) { cpu::instruction_set = set; });

  nb::enum_<Pooling>(m, "Pooling")
      .value("none", Pooling::kNone)
      .value("sum", Pooling::kSum)
      .value("mean", Pooling::kMean)
      .value("max", Pooling::kMax);
  nb::enum_<Dtype>(m, "Dtype")
      .value("float32", Dtype::kFloat32)
      .value("bfloat16", Dtype::kBFloat16)
      .value("float16", Dtype::kFloat16);
  nb::enum_<Rule>(m, "Rule")
      .value("SGD", Rule::kSgd)
      .value("Adam", Rule::kAdam)
      .value("Adagrad", Rule::kAdagrad)
      .value("RowWiseAdagrad", Rule::kRowWiseAdagrad);
  nb::class_<Init>(m, "Init").def(
      nb::init<uint64_t, bool, float, float, float, float, float, float>());
  nb::class_<Update>(m, "Update")
      .def(nb::init<Rule, int64_t, double, double, double, double, double, double, int64_t>());
}

void bind_views(nb::module_& m) {
  nb::class_<Index> index(m, "Index");
  index.def_rw("num_buckets", &Index::num_buckets);
  def_address(index, "buckets", &Index::buckets);
  m.attr("BUCKET_LANES") = Bucket::kLanes;
  m.attr("BUCKET_BYTES") = sizeof(Bucket);

  nb::class_<Pages> pages(m, "Pages");
  pages.def_rw("shift", &Pages::shift).def_rw("row_bytes", &Pages::row_bytes);
  def_address(pages, "pages", &Pages::pages);

  nb::class_<Queue> queue(m, "Queue");
  queue.def_rw("capacity", &Queue::capacity)
      .def_rw("size", &Queue::size)
      .def_rw("filled", &Queue::filled);
  def_address(queue, "heap", &Queue::heap);

  nb::class_<Spread>(m, "Spread").def(nb::init<int, int, int, bool>());

  nb::class_<Shard>(m, "Shard")
      .def(nb::init<>())
      .def_rw("dim", &Shard::dim)
      .def_rw("size", &Shard::size)
      .def_rw("first_column", &Shard::first_column)
      .def_rw("spread", &Shard::spread)
      .def_rw("init", &Shard::init)
      .def_rw("index", &Shard::index)
      .def_rw("keys", &Shard::keys)
      .def_rw("weights", &Shard::weights)
      .def_rw("state", &Shard::state)
      .def_rw("scores", &Shard::scores)
      .def_rw("stamps", &Shard::stamps)
      .def_rw("dtype", &Shard::dtype)
      .def_rw("zeros_if_missing", &Shard::zeros_if_missing)
      .def_rw("generation", &Shard::generation)
      .def_rw("queue", &Shard::queue)
      .def("row_words", &Shard::row_words)
      .def_rw("initial_state", &Shard::initial_state);

  nb::class_<WorkingSet> set(m, "WorkingSet");
  set.def(nb::init<Shard*>(), nb::keep_alive<1, 2>())
      .def_rw("num_entries", &WorkingSet::num_entries)
      .def_rw("epoch", &WorkingSet::epoch)
      .def_rw("size", &WorkingSet::size)
      .def_rw("routed", &WorkingSet::routed)
      .def_rw("located", &WorkingSet::located);
  def_address(set, "entries", &WorkingSet::entries);
  def_address(set, "keys", &WorkingSet::keys);
  def_address(set, "rows", &WorkingSet::rows);
  def_address(set, "addresses", &WorkingSet::addresses);
  def_address(set, "uses", &WorkingSet::uses);
  def_address(set, "scores", &WorkingSet::scores);
  def_address(set, "mean_squares", &WorkingSet::mean_squares);
  def_address(set, "sums", &WorkingSet::sums);

  nb::class_<cpu::Features>(m, "Features")
      .def(nb::init<>())
      .def(
          "add",
          [](cpu::Features& features, WorkingSet* set, Pooling pooling, uintptr_t ids,
             int64_t num_ids, uintptr_t offsets, int64_t num_offsets, int64_t num_bags,
             uintptr_t weights, bool has_padding, int64_t padding, bool counted, uintptr_t scores) {
            features.push_back({set, pooling, reinterpret_cast<const int64_t*>(ids), num_ids,
                                reinterpret_cast<const int64_t*>(offsets), num_offsets, num_bags,
                                has_padding, padding, reinterpret_cast<const float*>(weights),
                                counted, reinterpret_cast<const int64_t*>(scores)});
          })
      .def("last_slot", [](const cpu::Features& f, size_t i) { return f.at(i).last_slot; });
}

}  // namespace

NB_MODULE(_native, m) {
  // Megatron's DDP is never freed, and keeps its tables until the process ends.
  nb::set_leak_warnings(false);
  bind_options(m);
  bind_views(m);
  m.def("gradient_record_bytes", [](const WorkingSet& set, int64_t columns, bool bfloat16) {
    return GradientRecord(set, columns, bfloat16).bytes;
  });

  def_kernel(m, "advise_huge_pages", cpu::advise_huge_pages);
  def_kernel(m, "owners", cpu::owners);
  def_kernel(m, "find", cpu::find);
  def_kernel(m, "reindex", cpu::reindex);
  def_kernel(m, "insert", cpu::insert);
  def_kernel(m, "erase", cpu::erase);
  def_kernel(m, "gather", cpu::gather);
  def_kernel(m, "scatter", cpu::scatter);

  def_kernel(m, "set_scores", cpu::set_scores);
  def_kernel(m, "pop_lowest", cpu::pop_lowest);
  def_kernel(m, "put_back", cpu::put_back);

  def_kernel(m, "check_offsets", cpu::check_offsets);
  def_kernel(m, "scratch_size", cpu::scratch_size);
  def_kernel(m, "assign", cpu::assign);
  def_kernel(m, "pool", cpu::pool);
  def_kernel(m, "accumulate", cpu::accumulate);
  def_kernel(m, "weight_gradients", cpu::weight_gradients);

  def_kernel(m, "remap", cpu::remap);
  def_kernel(m, "borrow", cpu::borrow);
  def_kernel(m, "route_keys", cpu::route_keys);
  def_kernel(m, "route_gradients", cpu::route_gradients);
  def_kernel(m, "list_gradients", cpu::list_gradients);
  def_kernel(m, "locate", cpu::locate);
  def_kernel(m, "initialise", cpu::initialise);
  def_kernel(m, "serve", cpu::serve);
  def_kernel(m, "point", cpu::point);
  def_kernel(m, "pack", cpu::pack);
  def_kernel(m, "merge", cpu::merge);

  def_kernel(m, "sum_squares", cpu::sum_squares);
  def_kernel(m, "count_zeros", cpu::count_zeros);
  def_kernel(m, "count_keys", cpu::count_keys);
  def_kernel(m, "update", cpu::update);
}
