// The Python module. It trusts the sizes and strides that fmkernels/backends has checked.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "instruction_sets.h"

namespace py = pybind11;

namespace fm {
namespace {

// Shorter passes end sooner than another thread could use the GIL.
constexpr int64_t kElementsToReleaseGil = 8192;

char* data_pointer(py::handle tensor) {
  static const py::handle name = py::str("data_ptr").release();
  const auto address =
      py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(tensor.ptr(), name.ptr()));
  if (!address) throw py::error_already_set();
  void* data = PyLong_AsVoidPtr(address.ptr());
  if (!data) throw py::value_error("a tensor has elements but no memory");
  return static_cast<char*>(data);
}

void run(const Plan& plan, const py::list& operands, const py::list& outputs,
         const py::list& scalars, const py::list& first_indices, double divisor, bool fresh,
         int threads) {
  if (int(operands.size()) != plan.operand_count || outputs.size() != plan.results.size() ||
      scalars.size() != 2 * plan.terms.size()) {
    throw py::value_error("the operands, outputs or scalars do not match the terms");
  }
  Arguments arguments;
  arguments.divisor = divisor;
  arguments.fresh = fresh;
  arguments.threads = threads;
  int index = 0, noises = 0;
  for (py::handle operand : operands) {
    const Array& array = plan.arrays[index];
    if (array.access != Access::kUnused) arguments.data[index] = data_pointer(operand);
    if (array.dtype == Dtype::kNoise) {
      arguments.first_index[index] = first_indices[noises++].cast<int64_t>();
    }
    ++index;
  }
  for (py::handle output : outputs) arguments.data[index++] = data_pointer(output);
  double* next = arguments.scalars;
  for (py::handle scalar : scalars) *next++ = scalar.cast<double>();

  std::optional<py::gil_scoped_release> release;
  if (plan.elements >= kElementsToReleaseGil) release.emplace();
  instruction_set().run_fused(plan, arguments);
}

std::vector<std::string> instruction_set_names() {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported_instruction_sets()) names.push_back(set.name);
  return names;
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::class_<Plan>(module, "Plan")
      .def(py::init<int, bool, std::vector<int64_t>, int, const std::vector<Plan::ArraySpec>&,
                    const std::vector<std::array<int, 3>>&, std::vector<int>>());
  module.def("run", run);
  module.def("instruction_sets", instruction_set_names);
  module.def("instruction_set", [] { return instruction_set().name; });
  module.def("select_instruction_set", select_instruction_set);
}

}  // namespace fm
