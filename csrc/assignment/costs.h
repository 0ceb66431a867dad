// What an auction reads its costs from. `row(i)(k)` is the k-th vector of a row, which is 0 past
// the last column. Costs lie within `range` of each other and of 0.
#pragma once

#include <cmath>
#include <memory>
#include <vector>

#include "assignment/problem.h"
#include "runtime/fresh_pages.h"
#include "simd/simd.h"

namespace fm {
namespace {

constexpr int kGroup = 8;  // vectors between two notes of where the best one lies

template <class Value>
int vectors_in_row(int size) {
  return (size + kGroup * kLanes<Value> - 1) / (kGroup * kLanes<Value>)*kGroup;
}

// Prices stay below three times this, so a cost plus a price fits in 31 bits.
constexpr int32_t kDearest = 1 << 28;

// A matrix of integers from 0 to kDearest.
class StoredCosts {
 public:
  using Value = int32_t;
  static constexpr int kFewestForShortlists = 3000;

  explicit StoredCosts(int size)
      : vectors_(vectors_in_row<Value>(size)), costs_(new Ints[size * vectors_]) {
    advise_fresh_pages(reinterpret_cast<char*>(costs_.get()), sizeof(Ints) * size * vectors_);
  }

  Value* row_to_fill(int i) {
    std::fill_n(&costs_[(i + 1) * vectors_ - kGroup], kGroup, Ints{});
    return reinterpret_cast<Value*>(&costs_[i * vectors_]);
  }

  Value range() const { return kDearest; }
  Value at(int i, int j) const {
    return costs_[i * vectors_ + j / kLanes<Value>][j % kLanes<Value>];
  }
  FM_INLINE auto row(int i) const {
    return [costs = &costs_[i * vectors_]](int k) FM_LAMBDA { return costs[k]; };
  }
  FM_INLINE void prefetch(int i, int k) const { __builtin_prefetch(&costs_[i * vectors_ + k]); }

 private:
  const size_t vectors_;
  const std::unique_ptr<Ints[]> costs_;
};

// Minus the product of a row's point and a column's. In a few dimensions, computing that takes less
// time than reading it from a matrix. Points are filled up with zeros to Dims.
template <int Dims>
class PointCosts {
 public:
  using Value = double;
  using V = Vec<double>;
  static constexpr int kFewestForShortlists = 0;

  explicit PointCosts(const AssignmentProblem& problem)
      : rows_(problem.size * Dims), columns_(vectors_in_row<Value>(problem.size) * Dims) {
    double squares[2] = {};
    for (int i = 0; i < problem.size; ++i) {
      double own[2] = {};
      for (int d = 0; d < problem.dims; ++d) {
        const double x = static_cast<const double*>(problem.cost)[i * problem.dims + d];
        const double y = problem.column_points[i * problem.dims + d];
        rows_[i * Dims + d] = -x;
        columns_[i / kLanes<Value> * Dims + d][i % kLanes<Value>] = y;
        own[0] += x * x;
        own[1] += y * y;
      }
      for (int k : {0, 1}) squares[k] = std::isnan(own[k]) ? INFINITY : max(own[k], squares[k]);
    }
    range_ = 2 * std::sqrt(squares[0]) * std::sqrt(squares[1]);
  }

  Value range() const { return range_; }
  Value at(int i, int j) const { return row(i)(j / kLanes<Value>)[j % kLanes<Value>]; }
  FM_INLINE auto row(int i) const {
    return [x = &rows_[i * Dims], columns = columns_.data()](int k) FM_LAMBDA {
      V cost{};
      unrolled<Dims>([&](int d) FM_LAMBDA { cost += x[d] * columns[k * Dims + d]; });
      return cost;
    };
  }
  FM_INLINE void prefetch(int, int) const {}

 private:
  std::vector<double> rows_;
  std::vector<V> columns_;
  double range_;
};

}  // namespace
}  // namespace fm
