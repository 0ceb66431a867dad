// Short rows of logits, turned so that each lane holds one. Alone, such a row is a chain of sums
// across lanes, each of which waits for the one before.
#pragma once

#include "rows/logits.h"
#include "rows/matrices.h"

namespace fm {
namespace {

constexpr int kLongestShortRow = 128;

template <class T>
class RowsInLanes {
 public:
  using V = Vec<T>;

  explicit RowsInLanes(int width) : width(width), pitch_(rounded_up(width, kLanes<T>)) {}

  // Where a row's values go. It has room for whole vectors.
  T* row(int lane) { return rows_ + lane * pitch_; }

  // Fills `columns` from the first `count` rows, and returns their peaks. NaN is passed over.
  V turn(int count) {
    std::fill(row(count), row(kLanes<T>), 0);
    transpose(rows_, pitch_, kLanes<T>, width, reinterpret_cast<T*>(columns), kLanes<T>);
    V peaks = splat<V>(-kInfinite<T>);
    for (int k = 0; k < width; ++k) peaks = max(columns[k], peaks);
    return peaks;
  }

  const int width;
  V columns[kLongestShortRow];

 private:
  const int pitch_;
  alignas(64) T rows_[kLanes<T> * kLongestShortRow];
};

}  // namespace
}  // namespace fm
