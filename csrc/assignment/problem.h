// The linear assignment problem, for the Python module and for every instruction set.
#pragma once

#include <cstdint>
#include <functional>

namespace fm {

constexpr int kLargestAssignment = 16384;

struct AssignmentProblem {
  const void* cost;  // row-major, `size` by `size`
  bool wide;         // double, or else float
  int size;
  // The solver proves that its total is within `tolerance` * |total + offset| of the least.
  double offset, tolerance;
  int threads;
  const std::function<bool()>& cancelled;  // asked every millisecond or so
  int64_t* columns;                        // the result
};

}  // namespace fm
