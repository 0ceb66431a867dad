// Solves a batch of assignment problems across threads, and listens for Ctrl-C meanwhile.
#include <omp.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "bindings.h"

namespace fm {
namespace {

// Only the thread that Python called can handle a signal, so it looks out for the others.
class Cancellation {
 public:
  bool requested() {
    if (std::this_thread::get_id() == caller_ && !requested_ && Clock::now() > next_check_) {
      py::gil_scoped_acquire acquire;
      requested_ = PyErr_CheckSignals() != 0;
      next_check_ = Clock::now() + kInterval;
    }
    return requested_;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval{50};
  const std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point next_check_ = Clock::now() + kInterval;
  std::atomic<bool> requested_ = false;
};

template <class Cost>
py::tuple assign(const DenseArray<Cost>& costs, const DenseArray<double>& offsets, double tolerance,
                 int threads, const std::optional<DenseArray<double>>& points) {
  if (costs.ndim() != 3 || costs.shape(1) < 2 || costs.shape(1) > kLargestAssignment ||
      offsets.size() != costs.shape(0) || threads < 1) {
    throw py::value_error("costs must be a batch of matrices, with an offset for each");
  }
  const int64_t count = costs.shape(0), size = costs.shape(1), width = costs.shape(2);
  if (points ? points->size() != costs.size() || width > kMostPointDims || sizeof(Cost) != 8
             : width != size) {
    throw py::value_error("costs must be square, or float64 points like the columns' own");
  }
  DenseArray<int64_t> columns({count, size});
  DenseArray<double> totals(count);
  int64_t* const all_columns = columns.mutable_data();
  double* const all_totals = totals.mutable_data();

  Cancellation cancellation;
  const std::function<bool()> cancelled = [&] { return cancellation.requested(); };
  std::atomic<int64_t> next = 0, finished = 0;
  std::atomic<bool> out_of_memory = false;
  const auto work = [&](int threads_each) {
    for (int64_t k; (k = next++) < count; ++finished) {
      if (cancelled()) continue;
      try {
        all_totals[k] = instruction_set().solve_assignment(
            {costs.data() + k * size * width, std::is_same_v<Cost, double>, int(size),
             offsets.data()[k], tolerance, threads_each, cancelled, all_columns + k * size,
             points ? points->data() + k * size * width : nullptr, int(width)});
      } catch (const std::bad_alloc&) {
        out_of_memory = true;
      }
    }
    while (omp_get_thread_num() == 0 && finished < count && !cancelled()) std::this_thread::yield();
  };
  {
    py::gil_scoped_release release;
    if (count == 1 || threads == 1) {
      work(threads);
    } else {
#pragma omp parallel num_threads(threads)
      work(1);
    }
  }
  if (PyErr_Occurred()) throw py::error_already_set();
  if (out_of_memory) throw std::bad_alloc();
  return py::make_tuple(columns, totals);
}

}  // namespace

void bind_assignment(py::module_& module) {
  module.attr("LARGEST_ASSIGNMENT") = kLargestAssignment;
  module.attr("MOST_POINT_DIMS") = kMostPointDims;
  module.def("assign", assign<float>);
  module.def("assign", assign<double>);
}

}  // namespace fm
