// The softmax-weighted mean of a few-dimensional data set, for each of many queries.
// fmkernels/_kernels/posterior/reference.py is the specification.
#pragma once

#include <cstdint>

namespace fm {

constexpr int kMostPosteriorDims = 8;

// All arrays are row-major, and of double if `wide` is set or else of float.
struct PosteriorProblem {
  const void* points;   // `point_count` by `dims`
  const void* queries;  // `query_count` by 2 `dims` + 1
  double* results;      // `query_count` by `dims` + 1
  int64_t point_count, query_count;
  int dims;
  bool wide;
  int threads;
};

}  // namespace fm
