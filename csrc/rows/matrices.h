// Moves rows between an array and a dense buffer, and turns them so that each lane holds one.
#pragma once

#include <algorithm>
#include <optional>

#include "elementwise/storage.h"

namespace fm {
namespace {

constexpr int64_t rounded_up(int64_t count, int unit) { return (count + unit - 1) / unit * unit; }

// Equally spaced rows of an array.
struct Matrix {
  char* data;  // null if it is absent
  Dtype dtype;
  int64_t row_step, step;

  // If several rows lie end to end, here and where they are `pitch` apart.
  std::optional<Matrix> as_one_row(int64_t first, int count, int width, int pitch) const {
    if (count < 2 || pitch != width || row_step != width || (step != 1 && width != 1)) return {};
    return Matrix{data + first * width * element_size(dtype), dtype, 0, 1};
  }
};

// Copies rows to `to`, where they are `pitch` apart.
template <class T>
const T* stage(const Matrix& matrix, int64_t first, int count, int width, int pitch, T* to) {
  if (!matrix.data) return nullptr;
  if (const auto flat = matrix.as_one_row(first, count, width, pitch)) {
    return stage(*flat, 0, 1, count * width, 0, to);
  }
  with_type(matrix.dtype, matrix.data, [&](const auto* data) FM_LAMBDA {
    if (width == 1 && pitch == 1 && !matrix.row_step)
      return (void)std::fill_n(to, count, read(data));
    const int whole = matrix.step == 1 ? width / kLanes<T> * kLanes<T> : 0;
    for (int row = 0; row < count; ++row) {
      const auto* from = data + (first + row) * matrix.row_step;
      T* own = to + row * pitch;
      for (int i = 0; i < whole; i += kLanes<T>) store(own + i, read_vector<T>(from + i));
      for (int i = whole; i < width; ++i) own[i] = read(from + i * matrix.step);
    }
  });
  return to;
}

// The reverse, to rows that are dense.
template <class T>
void unstage(const Matrix& matrix, int64_t first, int count, int width, int pitch, const T* from) {
  if (const auto flat = matrix.as_one_row(first, count, width, pitch)) {
    return unstage(*flat, 0, 1, count * width, 0, from);
  }
  with_type(matrix.dtype, matrix.data, [&](auto* data) FM_LAMBDA {
    const int whole = width / kLanes<T> * kLanes<T>;
    for (int row = 0; row < count; ++row) {
      auto* to = data + (first + row) * matrix.row_step;
      const T* own = from + row * pitch;
      for (int i = 0; i < whole; i += kLanes<T>) write_vector(to + i, load<Vec<T>>(own + i));
      for (int i = whole; i < width; ++i) write(to + i, own[i]);
    }
  });
}

// A square of kLanes numbers a side.
template <class T>
FM_INLINE void transpose(const T* from, int from_pitch, T* to, int to_pitch) {
  constexpr int kSide = kLanes<T>;
  Vec<T> rows[kSide], mixed[kSide];
  unrolled<kSide>([&](int i) FM_LAMBDA { rows[i] = load<Vec<T>>(from + i * from_pitch); });
  unrolled<__builtin_ctz(kSide)>([&](int) FM_LAMBDA {
    unrolled<kSide / 2>([&](int i) FM_LAMBDA {
      mixed[2 * i] = shuffle<Interleave<0>>(rows[i], rows[i + kSide / 2]);
      mixed[2 * i + 1] = shuffle<Interleave<1>>(rows[i], rows[i + kSide / 2]);
    });
    unrolled<kSide>([&](int i) FM_LAMBDA { rows[i] = mixed[i]; });
  });
  unrolled<kSide>([&](int i) FM_LAMBDA { store(to + i * to_pitch, rows[i]); });
}

// A size below kLanes is taken up to that. What this adds to a row of `to` runs into the next rows,
// which are written later. Of a larger size, the last square overlaps its neighbour.
template <class T>
__attribute__((noinline)) void transpose(const T* from, int from_pitch, int rows, int columns,
                                         T* to, int to_pitch) {
  const int last_row = std::max(rows - kLanes<T>, 0),
            last_column = std::max(columns - kLanes<T>, 0);
  for (int next_row = 0; next_row < rows; next_row += kLanes<T>) {
    for (int next_column = 0; next_column < columns; next_column += kLanes<T>) {
      const int row = std::min(next_row, last_row), column = std::min(next_column, last_column);
      transpose(from + row * from_pitch + column, from_pitch, to + column * to_pitch + row,
                to_pitch);
    }
  }
}

}  // namespace
}  // namespace fm
