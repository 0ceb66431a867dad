// Launches fused passes. fmkernels/_kernels/elementwise has checked each against its tensors.
#include <memory>

#include "runtime/tensors.h"

namespace fm {
namespace {

// Shorter passes end sooner than another thread could use the GIL.
constexpr int64_t kElementsToReleaseGil = 32768;
constexpr int kMaxBuffers = 64, kMaxNumbers = 256;

// A pass, and the buffer of each of its arrays.
using PlacedPass = std::pair<Pass, std::vector<int>>;

// The call's buffers are its operands, its outputs, and the scratch that a prelude fills.
// Its numbers are two for each term, the divisor, each noise's first index, and the prelude's.
struct Launcher {
  Buffers buffers;
  std::vector<int64_t> scratch_ends;  // in bytes, within one allocation
  std::optional<Prelude> prelude;
  std::optional<PlacedPass> pass;
  Py_ssize_t number_count;
  py::object count_threads;

  py::object operator()(PyObject* const* given, Py_ssize_t count) const {
    if (count < 1 || !PyTuple_Check(given[0]) || PyTuple_GET_SIZE(given[0]) != number_count) {
      throw py::value_error("the numbers do not match the launch");
    }
    char* addresses[kMaxBuffers];
    const py::tuple outputs = buffers.open(given + 1, count - 1, addresses);
    std::unique_ptr<char[]> scratch;
    if (!scratch_ends.empty()) {
      scratch.reset(new char[scratch_ends.back()]);
      for (size_t k = 0; k < scratch_ends.size(); ++k) {
        addresses[buffers.size() + k] = scratch.get() + (k ? scratch_ends[k - 1] : 0);
      }
    }
    const int64_t elements = std::max(pass ? pass->first.work() : 0, prelude ? prelude->work() : 0);
    Arguments arguments;
    arguments.threads = elements < 2 * kElementsPerThread ? 1 : count_threads().cast<int>();
    PyObject* const* numbers = &PyTuple_GET_ITEM(given[0], 0);
    if (pass) read_arguments(numbers, addresses, arguments);
    double prelude_numbers[kMaxNumbers];
    for (int k = 0; prelude && k < prelude->numbers; ++k) {
      prelude_numbers[k] = as_double(numbers[number_count - prelude->numbers + k]);
    }

    {
      std::optional<py::gil_scoped_release> release;
      if (elements >= kElementsToReleaseGil) release.emplace();
      const InstructionSet& kernels = instruction_set();
      if (prelude) kernels.run_prelude(*prelude, addresses, prelude_numbers, arguments.threads);
      if (pass) kernels.run_elementwise(pass->first, arguments);
    }
    return outputs;
  }

  void read_arguments(PyObject* const* numbers, char* const* addresses, Arguments& into) const {
    const auto& [walk, places] = *pass;
    for (size_t k = 0; k < 2 * walk.terms.size(); ++k) into.scalars[k] = as_double(*numbers++);
    into.divisor = as_double(*numbers++);
    into.fresh_outputs = std::min(buffers.new_outputs(), walk.results.size());
    for (size_t k = 0; k < places.size(); ++k) {
      into.data[k] = addresses[places[k]];
      if (walk.arrays[k].dtype == Dtype::kNoise) {
        into.first_index[k] = PyLong_AsUnsignedLongLongMask(*numbers++);
        if (PyErr_Occurred()) throw py::error_already_set();
      }
    }
  }
};

using PortSpec = std::tuple<int, int, std::vector<int64_t>, int>;

std::vector<Prelude::Port> to_ports(const std::vector<PortSpec>& specs) {
  std::vector<Prelude::Port> ports;
  for (const auto& [buffer, dtype, strides, value] : specs) {
    ports.push_back({buffer, static_cast<Dtype>(dtype), strides, value});
  }
  return ports;
}

}  // namespace

void bind_elementwise(py::module_& module) {
  py::class_<Pass>(module, "Pass")
      .def(py::init<int, bool, std::vector<int64_t>, int, const std::vector<Pass::ArraySpec>&,
                    const std::vector<std::array<int, 3>>&, std::vector<int>>());
  py::class_<Prelude>(module, "Prelude")
      .def(py::init([](std::vector<int64_t> sizes, const std::vector<PortSpec>& loads,
                       const std::vector<PortSpec>& stores, int numbers,
                       const std::vector<InstructionSpec>& instructions) {
        if (numbers > kMaxNumbers) throw py::value_error("too many numbers for one pass");
        int64_t elements = 1;
        for (int64_t size : sizes) elements *= size;
        return Prelude{sizes,           elements,
                       to_ports(loads), to_ports(stores),
                       numbers,         to_instructions(instructions)};
      }));
  module.def(
      "elementwise_launcher",
      [](const Buffers& buffers, std::vector<int64_t> scratch_ends, std::optional<Prelude> prelude,
         std::optional<PlacedPass> pass, int number_count, py::object count_threads) {
        if (buffers.size() + scratch_ends.size() > kMaxBuffers) {
          throw py::value_error("too many operands for one pass");
        }
        return fast_function(Launcher{buffers, std::move(scratch_ends), std::move(prelude),
                                      std::move(pass), number_count, count_threads});
      });
}

}  // namespace fm
