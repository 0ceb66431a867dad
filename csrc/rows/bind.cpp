// Launches the kernels over rows. fmkernels/_kernels has checked each call against its tensors.
#include <map>

#include "runtime/fresh_pages.h"
#include "runtime/tensors.h"

namespace fm {
namespace {

struct RowLauncher {
  RunRows* InstructionSet::* kernel;
  Buffers buffers;
  RowProblem problem;
  py::object count_threads;

  py::object operator()(PyObject* const* given, Py_ssize_t count) const {
    if (count < 1 || !PyTuple_Check(given[0]) || PyTuple_GET_SIZE(given[0]) > kMostRowNumbers) {
      throw py::value_error("the numbers do not match the launch");
    }
    char* addresses[kMostRowArrays];
    const py::tuple outputs = buffers.open(given + 1, count - 1, addresses);
    RowArguments arguments{};
    for (size_t k = 0; k < problem.arrays.size(); ++k) {
      const int buffer = problem.arrays[k].buffer;
      arguments.data[k] = buffer < 0 ? nullptr : addresses[buffer];
    }
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(given[0]); ++k) {
      arguments.numbers[k] = as_double(PyTuple_GET_ITEM(given[0], k));
    }
    arguments.threads = count_threads().cast<int>();
    std::string fault;
    {
      std::optional<py::gil_scoped_release> release;
      if (problem.rows * problem.width >= 2 * kElementsPerThread) release.emplace();
      fault = (instruction_set().*kernel)(problem, arguments);
    }
    if (!fault.empty()) throw py::value_error(fault);
    return outputs;
  }
};

using ArraySpec = std::tuple<int, int, std::vector<int64_t>, int64_t>;

py::object row_launcher(const std::string& name, const Buffers& buffers, std::vector<int64_t> sizes,
                        int64_t width, const std::vector<ArraySpec>& arrays,
                        std::vector<int64_t> options, py::object count_threads) {
#define FM_NAMED_KERNEL(name, ...) {#name, &InstructionSet::run_##name},
  static const std::map<std::string, RunRows * InstructionSet::*> kKernels{
      FM_ROW_KERNELS(FM_NAMED_KERNEL, )};
  if (arrays.size() > kMostRowArrays || buffers.size() > kMostRowArrays) {
    throw py::value_error("too many operands for one launch");
  }
  RowProblem problem{std::move(sizes), 1, width, {}, std::move(options)};
  for (int64_t size : problem.sizes) problem.rows *= size;
  for (const auto& [buffer, dtype, strides, step] : arrays) {
    problem.arrays.push_back({buffer, static_cast<Dtype>(dtype), strides, step});
  }
  return fast_function(RowLauncher{kKernels.at(name), buffers, std::move(problem), count_threads});
}

}  // namespace

void bind_rows(py::module_& module) {
  module.def("row_launcher", row_launcher);
  module.def("advise_fresh_pages", [](uintptr_t address, int64_t bytes) {
    advise_fresh_pages(reinterpret_cast<char*>(address), bytes);
  });
}

}  // namespace fm
