// One row of logits, read by vectors in the arithmetic type T.
#pragma once

#include <cmath>

#include "rows/walk.h"
#include "simd/functions.h"

namespace fm {
namespace {

// Consecutive elements, at least one vector of them.
template <class T, class Stored>
struct Row {
  using V = Vec<T>;
  static constexpr int kStep = kLanes<T>, kUnrolled = 4;
  const Stored* data;
  int64_t size;

  FM_INLINE T operator[](int64_t i) const { return read(data + i); }
  FM_INLINE V vector(int64_t i) const { return read_vector<T>(data + i); }

  // Calls `action(first index, values, which of kUnrolled chains)`. The last vector overlaps its
  // neighbour, and holds `outside` there. Meanwhile the memory from `ahead` on is fetched.
  template <class Action>
  FM_INLINE void each(T outside, Action action, uintptr_t ahead = 0) const {
    int64_t i = 0;
    for (; i + kUnrolled * kStep <= size; i += kUnrolled * kStep) {
      for (size_t byte = 0; ahead && byte < kUnrolled * kStep * sizeof(Stored); byte += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead + i * sizeof(Stored) + byte), 0, 2);
      }
#pragma GCC unroll 4
      for (int k = 0; k < kUnrolled; ++k) action(i + k * kStep, vector(i + k * kStep), k);
    }
    for (; i + kStep <= size; i += kStep) action(i, vector(i), 0);
    if (i < size) {
      const V repeated = splat<V>(kStep - (size - i));
      action(size - kStep, iota<V>() < repeated ? splat<V>(outside) : vector(size - kStep), 1);
    }
  }

  // Writes `function` of each vector, possibly over the row itself.
  template <class To, class Function>
  FM_INLINE void transform(To* to, Function function, uintptr_t ahead = 0) const {
    const V last = function(vector(size - kStep));
    Row{data, size / kStep * kStep}.each(
        0, [&](int64_t i, V x, int) FM_LAMBDA { write_vector(to + i, function(x)); }, ahead);
    write_vector(to + size - kStep, last);
  }

  // NaN is passed over.
  FM_INLINE T largest() const {
    V peaks[kUnrolled];
    for (V& peak : peaks) peak = splat<V>(-kInfinite<T>);
    each(-kInfinite<T>, [&](int64_t, V x, int k) FM_LAMBDA { peaks[k] = max(x, peaks[k]); });
    return spread_max(max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3])))[0];
  }

  template <class Function>
  FM_INLINE T sum(T outside, Function function, uintptr_t ahead = 0) const {
    V sums[kUnrolled] = {};
    each(outside, [&](int64_t i, V x, int k) FM_LAMBDA { sums[k] += function(i, x); }, ahead);
    return spread_sum((sums[0] + sums[1]) + (sums[2] + sums[3]))[0];
  }
};

// Calls `action` with array `k` at the cursor as a Row. One that is strided, or shorter than a
// vector, is copied and filled up with `padding`.
template <class T, int Purpose, class Action>
FM_INLINE auto with_row(const RowProblem& problem, const RowCursor& at, int k, T padding,
                        Action action) {
  const int64_t size = problem.width;
  int64_t step = problem.arrays[k].step;
  char* data = at.address(k);
  const bool is_half = sizeof(T) == 4 && element_size(at.dtype(k)) == 2;
  if (step != 1 && size >= kLanes<T> && is_half) {  // converted later, by the vector
    uint16_t* copy = thread_buffer<uint16_t, Purpose>(size);
    for (int64_t i = 0; i < size; ++i) std::memcpy(copy + i, data + 2 * i * step, 2);
    data = reinterpret_cast<char*>(copy), step = 1;
  }
  if (step != 1 || size < kLanes<T> || !streams_directly<T>(at.dtype(k))) {
    T* copy = thread_buffer<T, Purpose>(size);
    with_type(at.dtype(k), at.address(k), [&](const auto* from) FM_LAMBDA {
      const Vec<T> rest = splat<Vec<T>>(padding);
      if constexpr (kHasLanes<T, std::decay_t<decltype(*from)>>) {
        if (step == 1) {
          return store(copy, iota<Vec<T>>() < T(size) ? read_lanes<T>(from, size) : rest);
        }
      }
      store(copy, rest);
      for (int64_t i = 0; i < size; ++i) copy[i] = read(from + i * step);
    });
    data = reinterpret_cast<char*>(copy);
  } else if constexpr (std::is_same_v<T, float>) {
    if (at.dtype(k) == Dtype::kBfloat16)
      return action(Row<T, Bfloat16>{reinterpret_cast<Bfloat16*>(data), size});
    if (at.dtype(k) == Dtype::kFloat16)
      return action(Row<T, Float16>{reinterpret_cast<Float16*>(data), size});
  }
  return action(Row<T, T>{reinterpret_cast<T*>(data), std::max<int64_t>(size, kLanes<T>)});
}

// To a buffer with room for whole vectors.
template <class T, int Purpose>
FM_INLINE void copy_row(const RowProblem& problem, const RowCursor& at, int k, T padding, T* to) {
  with_row<T, Purpose>(problem, at, k, padding, [&](const auto& row) FM_LAMBDA {
    row.transform(to, [](Vec<T> x) FM_LAMBDA { return x; });
  });
}

}  // namespace
}  // namespace fm
