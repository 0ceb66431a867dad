// What the kernels over tokens share: each walks the tokens' shape, and calls a position a row.
// fmkernels/_kernels/rows.py describes the arrays, and each kernel says which are which.
#pragma once

#include <string>
#include <vector>

#include "elementwise/pass.h"

namespace fm {

constexpr int kMostRowArrays = 8, kMostRowNumbers = 4;

struct RowArray {
  int buffer;  // its place among the call's operands and outputs, or -1 if it is absent
  Dtype dtype;
  std::vector<int64_t> strides;
  int64_t step;  // along the vocabulary
};

struct RowProblem {
  std::vector<int64_t> sizes;
  int64_t rows, vocabulary;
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

}  // namespace fm
