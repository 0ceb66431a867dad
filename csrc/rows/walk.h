// Walks the rows of a problem on torch's threads.
#pragma once

#include <omp.h>

#include <algorithm>

#include "elementwise/storage.h"
#include "rows/problem.h"

namespace fm {
namespace {

// Every array's address at one row.
class RowCursor {
 public:
  RowCursor(const RowProblem& problem, const RowArguments& arguments, int64_t row)
      : problem_(problem), arguments_(arguments), arrays_(problem.arrays.size()) {
    for (int k = 0; k < arrays_; ++k) {
      steps_[k] = problem.arrays[k].strides.back() * element_size(dtype(k));
    }
    seek(row);
  }

  // So many rows are equally spaced from here on. `skip` passes no more of them.
  int64_t left_in_run() const { return run_end_ - row_; }
  FM_INLINE void skip(int64_t count) {
    if ((row_ += count) == run_end_) seek(row_);
  }
  FM_INLINE void next() { skip(1); }

  int64_t row() const { return row_; }
  bool has(int k) const { return arguments_.data[k]; }
  Dtype dtype(int k) const { return problem_.arrays[k].dtype; }
  char* address(int k) const { return reinterpret_cast<char*>(address_ahead(k, 0)); }
  // Of a later row, as far as it lies in this run. A prefetch never faults.
  uintptr_t address_ahead(int k, int rows = 1) const {
    return origins_[k] + (row_ + rows) * steps_[k];
  }

  template <class T>
  T& at(int k) const {
    return *reinterpret_cast<T*>(address(k));
  }
  bool selects(int mask) const { return !has(mask) || at<uint8_t>(mask); }
  // Of an array that is float32 or float64.
  double real(int k) const { return dtype(k) == Dtype::kFloat64 ? at<double>(k) : at<float>(k); }

 private:
  void seek(int64_t row) {
    row_ = row;
    run_end_ = row + problem_.sizes.back() - row % problem_.sizes.back();
    int64_t offsets[kMostRowArrays] = {};
    for (int axis = problem_.sizes.size() - 1; row && axis >= 0; row /= problem_.sizes[axis--]) {
      const int64_t position = row % problem_.sizes[axis];
      for (int k = 0; k < arrays_; ++k) offsets[k] += position * problem_.arrays[k].strides[axis];
    }
    for (int k = 0; k < arrays_; ++k) {
      origins_[k] = reinterpret_cast<uintptr_t>(arguments_.data[k]) +
                    offsets[k] * element_size(dtype(k)) - row_ * steps_[k];
    }
  }

  const RowProblem& problem_;
  const RowArguments& arguments_;
  const int arrays_;
  int64_t row_, run_end_;
  // Where row 0 would be, were all rows spaced as in this run.
  uintptr_t origins_[kMostRowArrays] = {}, steps_[kMostRowArrays] = {};
};

// Calls `run(cursor, count)` on runs of rows, each of about `cost` elements' work. Threads take
// runs as they come, since rows may be skipped. Returns the fault of the earliest run that has one.
template <class Run>
std::string for_runs_of_rows(const RowProblem& problem, const RowArguments& arguments, int64_t cost,
                             Run run) {
  const int64_t length = std::max<int64_t>(kElementsPerThread / cost, 1);
  if (arguments.threads < 2 || problem.rows < 2 * length) {
    RowCursor cursor(problem, arguments, 0);
    return run(cursor, problem.rows);
  }
  // Long runs keep a thread within its own pages, and let it fetch the next row early.
  const int64_t share = std::max(length, problem.rows / (16 * arguments.threads));
  std::string earliest;
  int64_t earliest_row = problem.rows;
#pragma omp parallel for num_threads(arguments.threads) schedule(dynamic)
  for (int64_t first = 0; first < problem.rows; first += share) {
    RowCursor cursor(problem, arguments, first);
    const std::string fault = run(cursor, std::min(share, problem.rows - first));
    if (fault.empty()) continue;
#pragma omp critical
    if (first < earliest_row) {
      earliest = fault;
      earliest_row = first;
    }
  }
  return earliest;
}

// A thread's own memory, with room for whole vectors past `size`.
template <class T, int Purpose>
T* thread_buffer(int64_t size) {
  static thread_local std::vector<T> buffer;
  if (int64_t(buffer.size()) < size + 256) buffer.resize(size + 256);
  return buffer.data();
}

inline std::string token_fault(const char* name, int64_t token, int64_t vocabulary) {
  return std::string(name) + " holds the token " + std::to_string(token) + ", which is " +
         (token < 0 ? "negative" : "outside the vocabulary of " + std::to_string(vocabulary));
}

inline std::string row_fault(int64_t row, const char* problem) {
  return "logits has a row " + std::string(problem) + " (row " + std::to_string(row) +
         " of those in one call)";
}

}  // namespace
}  // namespace fm
