// The module `_cuda`: the CUDA kernels. Their views are the types that `_native` binds.
#include <nanobind/stl/function.h>

#include "bindings/kernels.h"
#include "cuda/kernels.h"

using namespace dynemb;

NB_MODULE(_cuda, m) {
  nb::class_<cuda::Context>(m, "Context")
      .def(nb::init<int, uintptr_t, cuda::Context::Allocator, cuda::Context::Uploader>());
#define DYNEMB_BIND(name) def_kernel<const cuda::Context&>(m, #name, cuda::name);
  DYNEMB_KERNELS(DYNEMB_BIND)
}
