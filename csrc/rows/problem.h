// What the kernels over rows share. Each walks a shape whose positions hold a row: a token's
// logits, a query or a point. fmkernels/_kernels/rows.py describes the arrays, and each kernel says
// which are which.
#pragma once

#include <string>
#include <vector>

#include "elementwise/pass.h"

namespace fm {

constexpr int kMostRowArrays = 10, kMostRowNumbers = 5;

struct RowArray {
  int buffer;  // its place among the call's operands and outputs, or -1 if it is absent
  Dtype dtype;
  std::vector<int64_t> strides;
  int64_t step;  // within a row
};

struct RowProblem {
  std::vector<int64_t> sizes;
  int64_t rows, width;
  std::vector<RowArray> arrays;
  std::vector<int64_t> options;
};

struct RowArguments {
  char* data[kMostRowArrays];  // null for an absent array
  double numbers[kMostRowNumbers];
  int threads;
};

// Returns what is wrong with the values that it read, or nothing.
using RunRows = std::string(const RowProblem&, const RowArguments&);

// Applies `each` to the name of every such kernel.
#define FM_ROW_KERNELS(each, ...)                                                                \
  each(token_loss, __VA_ARGS__) each(token_gradient, __VA_ARGS__) each(categorical, __VA_ARGS__) \
      each(mixture, __VA_ARGS__) each(attention, __VA_ARGS__) each(nearest, __VA_ARGS__)         \
          each(points, __VA_ARGS__)

}  // namespace fm
