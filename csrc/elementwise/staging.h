// Moves a tile between an array of any layout and a dense buffer in L1.
// Buffers have room past the tile's end, so whole vectors may spill over it; arrays do not.
#pragma once

#include <algorithm>

#include "elementwise/noise.h"
#include "elementwise/storage.h"

namespace fm {
namespace {

// Vectors where they fit, the last one overlapping its neighbour, so that none passes `count`.
template <int Lanes, class Vector, class Element>
FM_INLINE void cover(int count, Vector vector, Element element) {
  if (count < Lanes) {
    for (int i = 0; i < count; ++i) element(i);
    return;
  }
  for (int i = 0; i < count - Lanes; i += Lanes) vector(i);
  vector(count - Lanes);
}

// Calls `action(offset in the array, offset in the tile, length)` for each consecutive run.
template <class Action>
FM_INLINE void for_each_run(const Array& array, int count, Action action) {
  if (array.access == Access::kDense) return action(0, 0, count);
  const int64_t* start = array.starts.data();
  for (int i = 0, run = array.run; i < count; i += run) action(*start++, i, run);
}

template <class V, class Stored, class T>
FM_INLINE void gather_repeats(const Array& array, const Stored* from, int count, T* buffer) {
  for_each_run(array, count, [&](int64_t start, int at, int run) FM_LAMBDA {
    const V value = splat<V>(read(from + start));
    store(buffer + at, value);
    for (int i = kLanesOf<V>; i < run; i += kLanesOf<V>) store(buffer + at + i, value);
  });
}

// The array has `left` elements from `data` on.
template <class T>
void gather(const Array& array, char* data, int64_t left, int count, T* buffer) {
  with_type(array.dtype, data, [&](const auto* from) FM_LAMBDA {
    if (array.access == Access::kScattered) {
      const int64_t* starts = array.starts.data();
#pragma GCC unroll 4
      for (int i = 0; i < count; ++i) buffer[i] = read(from + starts[i]);
    } else if (array.access == Access::kRuns && array.run < kLanes<T>) {
      for_each_run(array, count, [&](int64_t start, int at, int run) FM_LAMBDA {
        if (start + kLanes<T> <= left) return store(buffer + at, read_vector<T>(from + start));
        for (int i = 0; i < run; ++i) buffer[at + i] = read(from + start + i);
      });
    } else if (array.access != Access::kRepeats) {
      // The processor's own prefetcher loses its way in short runs.
      const size_t later = kPrefetchBytes / (array.run * sizeof *from);
      const int64_t ahead = later < array.starts.size() ? array.starts[later] : 0;
      for_each_run(array, count, [&](int64_t start, int at, int run) FM_LAMBDA {
        for (int i = 0; ahead && i < run; i += 64 / sizeof *from)
          __builtin_prefetch(from + start + ahead + i);
        cover<kLanes<T>>(
            run, [&](int i) FM_LAMBDA { store(buffer + at + i, read_vector<T>(from + start + i)); },
            [&](int i) FM_LAMBDA { buffer[at + i] = read(from + start + i); });
      });
    } else if (array.run <= 4) {
      gather_repeats<Vec<T, 4>>(array, from, count, buffer);
    } else {
      gather_repeats<Vec<T>>(array, from, count, buffer);
    }
  });
}

// Of an array that repeats its values, one for every `run` elements.
template <class T>
void gather_for_runs(const Array& array, char* data, int count, int run, T* buffer) {
  const int copies = array.run / run;
  with_type(array.dtype, data, [&](const auto* from) FM_LAMBDA {
    for_each_run(array, count, [&](int64_t start, int, int) FM_LAMBDA {
      const T value = read(from + start);
      for (int k = 0; k < copies; ++k) *buffer++ = value;
    });
  });
}

template <class T>
void scatter(const Array& array, char* data, int count, const T* buffer) {
  with_type(array.dtype, data, [&](auto* to) FM_LAMBDA {
    for_each_run(array, count, [&](int64_t start, int at, int run) FM_LAMBDA {
      cover<kLanes<T>>(
          run,
          [&](int i) FM_LAMBDA { write_vector(to + start + i, load<Vec<T>>(buffer + at + i)); },
          [&](int i) FM_LAMBDA { write(to + start + i, buffer[at + i]); });
    });
  });
}

// Each lane adds at most kMaxTile / 16 values in T; the lanes are then added in double.
template <class T>
FM_INLINE double sum(const T* values, int count) {
  constexpr int kStep = kLanes<T>;
  constexpr int kAccumulators = 64 / kStep < 8 ? 4 : 8;
  double total = 0;
  int i = 0;
  if (count >= kStep) {
    Vec<T> partial[kAccumulators] = {};
    for (; i + kAccumulators * kStep <= count; i += kAccumulators * kStep) {
      for (int k = 0; k < kAccumulators; ++k) partial[k] += load<Vec<T>>(values + i + k * kStep);
    }
    for (; i + kStep <= count; i += kStep) partial[0] += load<Vec<T>>(values + i);
    for (int half = kAccumulators / 2; half > 0; half /= 2) {
      for (int k = 0; k < half; ++k) partial[k] += partial[k + half];
    }
    double lanes[kStep];
    for (int k = 0; k < kStep; ++k) lanes[k] = partial[0][k];
    for (int half = kStep / 2; half > 0; half /= 2) {
      for (int k = 0; k < half; ++k) lanes[k] += lanes[k + half];
    }
    total = lanes[0];
  }
  for (; i < count; ++i) total += values[i];
  return total;
}

template <class T>
FM_INLINE double wide_sum(const T* values, int count) {
  constexpr int kStep = kLanes<double>, kAccumulators = 4;
  Vec<double> partial[kAccumulators] = {};
  double total = 0;
  int i = 0;
  for (; i + kAccumulators * kStep <= count; i += kAccumulators * kStep) {
    for (int k = 0; k < kAccumulators; ++k) partial[k] += load_as_doubles(values + i + k * kStep);
  }
  if (i > 0) {
    const Vec<double> lanes = (partial[0] + partial[1]) + (partial[2] + partial[3]);
    for (int k = 0; k < kStep; ++k) total += lanes[k];
  }
  for (; i < count; ++i) total += values[i];
  return total;
}

// Drawing leaves the memory system idle, so it fetches the tile's dense arrays meanwhile.
class Prefetcher {
 public:
  void clear() { count_ = 0; }
  void add(Stream stream) { streams_[count_++] = stream; }

  // One draw's worth, from element `first`. A prefetch never faults, so it may pass the end.
  FM_INLINE void fetch(int first) const {
    for (int k = 0; k < count_; ++k) {
      const int size = element_size(streams_[k].dtype);
      const uintptr_t start = reinterpret_cast<uintptr_t>(streams_[k].data) + first * size;
      for (int byte = 0; byte < kValuesPerDraw * size; byte += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(start + byte), 0, 2);
      }
    }
  }

 private:
  Stream streams_[kMaxArrays];
  int count_ = 0;
};

// Draws a tile whose first element has logical index `first`, and returns where its values begin.
// `spare` has room for four tiles.
template <class T>
T* draw_tile(const Array& noise, uint64_t seed, uint64_t first, int count, T* buffer, T* spare,
             const Prefetcher& prefetcher) {
  static_assert(kMostCountersPerDraw % kCountersPerDraw == 0);
  const uint64_t counter = int64_t(first) >> 2;
  const int phase = first % 4;
  const CounterMap* map = noise.access == Access::kDense ? nullptr : &noise.counter_maps[phase];
  const int values = map ? 4 * map->counters.size() : phase + count;
  T* out = map ? spare : buffer;
  const auto counters = [&](int at) FM_LAMBDA {
    return counter + (map ? load<Longs>(&map->counters[at]) : iota<Longs>() + at);
  };
  draw(seed, counters, values, out, [&](int at) FM_LAMBDA { prefetcher.fetch(at); });
  if (!map) return buffer + phase;
  const int* places = map->places.data();
#pragma GCC unroll 4
  for (int i = 0; i < count; ++i) buffer[i] = spare[places[i]];
  return buffer;
}

}  // namespace
}  // namespace fm
