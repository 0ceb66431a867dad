// Runs a prelude's instructions on a chunk of elements at a time.
#pragma once

#include <algorithm>
#include <vector>

#include "elementwise/storage.h"
#include "simd/functions.h"

namespace fm {
namespace {

constexpr int kChunk = 128;

// Calls `action(place in the chunk, offset in the array)` for `count` elements from `first`.
template <class Action>
FM_INLINE void for_each_offset(const Prelude& prelude, const Prelude::Port& port, int64_t first,
                               int count, Action action) {
  const int64_t columns = prelude.sizes.back(), step = port.strides.back();
  for (int done = 0; done < count;) {
    int64_t offset = 0, rest = first + done;
    const int run = std::min<int64_t>(count - done, columns - rest % columns);
    for (int axis = prelude.sizes.size() - 1; rest; rest /= prelude.sizes[axis--]) {
      offset += rest % prelude.sizes[axis] * port.strides[axis];
    }
    if (step == 1) {
      for (int i = 0; i < run; ++i) action(done + i, offset + i);
    } else {
      for (int i = 0; i < run; ++i) action(done + i, offset + i * step);
    }
    done += run;
  }
}

void run_chunks(const Prelude& prelude, char* const* buffers, const double* numbers, int64_t begin,
                int64_t end) {
  using V = Vec<double>;
  constexpr int kStep = kLanes<double>;
  struct alignas(64) Chunk {
    double lanes[kChunk];
  };
  static thread_local std::vector<Chunk> storage;
  const size_t first_result = prelude.loads.size() + prelude.numbers;
  if (const size_t needed = first_result + prelude.instructions.size(); storage.size() < needed) {
    storage.resize(needed);
  }
  Chunk* const values = storage.data();
  for (int k = 0; k < prelude.numbers; ++k) {
    double* to = values[prelude.loads.size() + k].lanes;
    for (int i = 0; i < std::min<int64_t>(prelude.elements, kChunk); i += kStep) {
      store(to + i, splat<V>(numbers[k]));
    }
  }

  for (int64_t chunk = begin; chunk < end; ++chunk) {
    const int64_t first = chunk * kChunk;
    const int count = std::min<int64_t>(kChunk, prelude.elements - first);
    for (const Prelude::Port& port : prelude.loads) {
      double* to = values[port.value].lanes;
      with_type(port.dtype, buffers[port.buffer], [&](const auto* from) FM_LAMBDA {
        for_each_offset(prelude, port, first, count,
                        [&](int i, int64_t offset) FM_LAMBDA { to[i] = read(from + offset); });
      });
    }
    Chunk* result = values + first_result;
    for (const auto [operation, a, b, c] : prelude.instructions) {
      for (int i = 0; i < count; i += kStep) {
        store(result->lanes + i,
              evaluate<VectorMath>(operation, load<V>(values[a].lanes + i),
                                   load<V>(values[b].lanes + i), load<V>(values[c].lanes + i)));
      }
      ++result;
    }
    for (const Prelude::Port& port : prelude.stores) {
      const double* from = values[port.value].lanes;
      with_type(port.dtype, buffers[port.buffer], [&](auto* to) FM_LAMBDA {
        for_each_offset(prelude, port, first, count,
                        [&](int i, int64_t offset) FM_LAMBDA { write(to + offset, from[i]); });
      });
    }
  }
}

}  // namespace
}  // namespace fm
