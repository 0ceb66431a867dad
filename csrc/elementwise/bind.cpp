// Runs fused passes on tensors. fmkernels/backends has checked each pass against them.
#include "bindings.h"

namespace fm {
namespace {

// Shorter passes end sooner than another thread could use the GIL.
constexpr int64_t kElementsToReleaseGil = 8192;

py::handle name(const char* text) { return PyUnicode_InternFromString(text); }

py::object call_method(py::handle object, py::handle name) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// A storage can shrink under its tensors, as when FSDP frees a parameter, so unless the tensor is
// `fresh` this checks that `array` lies inside it.
char* data_pointer(py::handle tensor, const Array& array, bool fresh) {
  static const py::handle data_ptr = name("data_ptr"), untyped_storage = name("untyped_storage"),
                          nbytes = name("nbytes");
  const auto data = call_method(tensor, data_ptr).cast<uintptr_t>();
  if (!fresh) {
    const py::object storage = call_method(tensor, untyped_storage);
    const auto start = call_method(storage, data_ptr).cast<uintptr_t>();
    const auto size = call_method(storage, nbytes).cast<uintptr_t>();
    const int64_t bytes = array.dtype == Dtype::kNoise ? 8 : array.span * element_size(array.dtype);
    if (!start || data + bytes > start + size) {
      throw py::value_error("a tensor reaches past the end of its memory");
    }
  }
  return reinterpret_cast<char*>(data);
}

void run(const Pass& pass, py::handle count_threads, py::handle call, const py::list& operands,
         const py::list& outputs, bool fresh) {
  static const py::handle scalars_name = name("scalars"), divisor = name("divisor"),
                          first_indices = name("first_indices");
  const py::list scalars = call.attr(scalars_name);
  if (int(operands.size()) != pass.operand_count || outputs.size() != pass.results.size() ||
      scalars.size() != 2 * pass.terms.size()) {
    throw py::value_error("the operands, outputs or scalars do not match the terms");
  }
  Arguments arguments;
  arguments.divisor = call.attr(divisor).cast<double>();
  arguments.fresh = fresh;
  arguments.threads = pass.elements < kElementsPerThread / 2 ? 1 : count_threads().cast<int>();
  int index = 0, noises = 0;
  for (py::handle operand : operands) {
    const Array& array = pass.arrays[index];
    if (array.access != Access::kUnused)
      arguments.data[index] = data_pointer(operand, array, false);
    if (array.dtype == Dtype::kNoise) {
      arguments.first_index[index] = py::list(call.attr(first_indices))[noises++].cast<int64_t>();
    }
    ++index;
  }
  for (py::handle output : outputs) {
    arguments.data[index] = data_pointer(output, pass.arrays[index], fresh);
    ++index;
  }
  double* next = arguments.scalars;
  for (py::handle scalar : scalars) *next++ = scalar.cast<double>();

  std::optional<py::gil_scoped_release> release;
  if (pass.elements >= kElementsToReleaseGil) release.emplace();
  instruction_set().run_elementwise(pass, arguments);
}

}  // namespace

void bind_elementwise(py::module_& module) {
  module.def("prepare",
             [](py::object count_threads, int formula, bool wide, std::vector<int64_t> sizes,
                int kept, const std::vector<Pass::ArraySpec>& arrays,
                const std::vector<std::array<int, 3>>& terms, std::vector<int> results) {
               return py::cpp_function(
                   [pass = Pass(formula, wide, sizes, kept, arrays, terms, results), count_threads](
                       py::handle call, const py::list& operands, const py::list& outputs,
                       bool fresh) { run(pass, count_threads, call, operands, outputs, fresh); });
             });
}

}  // namespace fm
