// The linear assignment problem, for the Python module and for every instruction set.
#pragma once

#include <cstdint>
#include <functional>

namespace fm {

constexpr int kLargestAssignment = 16384, kMostPointDims = 8;

struct AssignmentProblem {
  const void* cost;  // row-major, `size` by `size`
  bool wide;         // double, or else float
  int size;
  // The solver proves that its total is within `tolerance` * |total + offset| of the least.
  double offset, tolerance;
  int threads;
  const std::function<bool()>& cancelled;  // asked every millisecond or so
  int64_t* columns;                        // the result
  // If given, `cost` holds the rows' points, and a cost is minus the product of two. Both are
  // doubles, `size` by `dims`.
  const double* column_points;
  int dims;
};

}  // namespace fm
