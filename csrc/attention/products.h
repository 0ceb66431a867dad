// A matrix product and its tangent, in registers. Both of attention's products are this one.
#pragma once

#include "simd/simd.h"

namespace fm {
namespace {

// A product's tile is kRows numbers by kColumns vectors. With its tangent it fills the registers.
constexpr int kRows = kVectorRegisters == 32 ? 4 : 6;
constexpr int kColumns = kVectorRegisters == 32 ? 2 : 1;

// For each query of a tile, a value and its tangent.
template <class T>
struct Dual {
  Vec<T> value[kColumns], tangent[kColumns];
};

// A matrix of plain numbers, and its tangent, which may be null.
template <class T>
struct Factor {
  const T *values, *tangents;
  int64_t row_step, depth_step;
};

template <bool HasTangent, class T, class Start>
FM_INLINE void multiply_rows(const Factor<T>& left, const Dual<T>* right, int depth, Dual<T>* out,
                             int first, Start start) {
  using V = Vec<T>;
  Dual<T> sums[kRows];
  unrolled<kRows>([&](int r) FM_LAMBDA { start(out[first + r], sums[r]); });
  int64_t at = first * left.row_step;
  for (int k = 0; k < depth; ++k, at += left.depth_step) {
    V value[kColumns], tangent[kColumns];
    unrolled<kColumns>([&](int c) FM_LAMBDA {
      value[c] = opaque(right[k].value[c]);
      tangent[c] = opaque(right[k].tangent[c]);
    });
    unrolled<kRows>([&](int r) FM_LAMBDA {
      const V factor = splat<V>(left.values[at + r * left.row_step]);
      unrolled<kColumns>([&](int c) FM_LAMBDA {
        sums[r].tangent[c] += factor * tangent[c];
        sums[r].value[c] += factor * value[c];
      });
      if constexpr (HasTangent) {
        const V moved = splat<V>(left.tangents[at + r * left.row_step]);
        unrolled<kColumns>([&](int c) FM_LAMBDA { sums[r].tangent[c] += moved * value[c]; });
      }
    });
  }
  unrolled<kRows * kColumns>([&](int i) FM_LAMBDA {
    const int r = i / kColumns, c = i % kColumns;
    out[first + r].value[c] = sums[r].value[c];
    out[first + r].tangent[c] = sums[r].tangent[c];
  });
}

// out[r] = what `start(out[r], sum)` makes of the old row + the sum over k of left(r, k) right[k].
// Rows come in whole multiples of kRows.
template <class T, class Start>
FM_INLINE void multiply(const Factor<T>& left, const Dual<T>* right, int rows, int depth,
                        Dual<T>* out, Start start) {
  for (int first = 0; first < rows; first += kRows) {
    left.tangents ? multiply_rows<true>(left, right, depth, out, first, start)
                  : multiply_rows<false>(left, right, depth, out, first, start);
  }
}

}  // namespace
}  // namespace fm
