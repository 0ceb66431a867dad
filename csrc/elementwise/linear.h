// Compile-time instances of the commonest passes: sums of a few arrays of one dtype, written out or
// squared and added up. They walk rows in place, and round as the interpreter of block.h does.
#pragma once

#include <algorithm>

#include "elementwise/block.h"

namespace fm {
namespace {

// Within a tile, `count` elements in runs of `run`. A run that is shorter than a vector is read and
// written as a whole one.
template <class T>
struct LinearForm {
  int terms, count, run;
  T constant, gains[kMostLinearTerms];
  const char* sources[kMostLinearTerms];
  int64_t pitches[kMostLinearTerms];  // between the starts of runs
};

// Calls `pair(index in the tile, vector, next vector)` along each run. What is left of one goes to
// `single(index, vector, lanes that were seen already)`. Long runs begin with a `single` too, if
// that makes their pairs start where `skew` plus the index is a multiple of a vector.
template <class Stored, int Terms, class T, class Pair, class Single>
FM_INLINE void walk(const LinearForm<T>& form, int64_t skew, Pair pair, Single single) {
  constexpr int kStep = kLanes<T>;
  const Stored* from[Terms];
  int64_t pitches[Terms];
  Vec<T> gains[Terms];
  const Vec<T> constant = splat<Vec<T>>(form.constant);
  unrolled<Terms>([&](int k) FM_LAMBDA {
    from[k] = reinterpret_cast<const Stored*>(form.sources[k]);
    pitches[k] = form.pitches[k];
    gains[k] = splat<Vec<T>>(form.gains[k]);
  });
  const auto at = [&](int64_t i) FM_LAMBDA {
    Vec<T> sum = constant;
    unrolled<Terms>([&](int k) FM_LAMBDA { sum += gains[k] * read_vector<T>(from[k] + i); });
    return sum;
  };
  const int64_t run = form.run, count = form.count;
  for (int64_t first = 0; first < count; first += run) {
    int64_t i = skew >= 0 && run >= 8 * kStep ? -(skew + first) & (kStep - 1) : 0;
    if (i) single(first, at(0), 0);
    for (; i + 2 * kStep <= run; i += 2 * kStep) pair(first + i, at(i), at(i + kStep));
    if (i + kStep <= run) single(first + i, at(i), 0), i += kStep;
    if (i < run) {
      const int64_t last = std::max<int64_t>(run - kStep, 0);
      single(first + last, at(last), i - last);
    }
    unrolled<Terms>([&](int k) FM_LAMBDA { from[k] += pitches[k]; });
  }
}

// Calls `action` with a null pointer to what `dtype` stores, and the number of terms as a type.
template <int Terms = 1, class T, class Action>
FM_INLINE void with_instance(const LinearForm<T>& form, Dtype dtype, Action action) {
  if constexpr (Terms < kMostLinearTerms) {
    if (form.terms > Terms) return with_instance<Terms + 1>(form, dtype, action);
  }
  with_stream<T>({nullptr, dtype}, [&](auto* type) FM_LAMBDA {
    if constexpr (sizeof *type == sizeof(T) || (sizeof *type == 2 && sizeof(T) == 4)) {
      action(type, std::integral_constant<int, Terms>());
    }
  });
}

template <class T>
__attribute__((noinline)) void write_linear(const LinearForm<T>& form, Stream output,
                                            bool past_cache) {
  using V = Vec<T>;
  with_instance(form, output.dtype, [&](auto* type, auto terms) FM_LAMBDA {
    const auto to = reinterpret_cast<decltype(type)>(output.data);
    walk<std::remove_pointer_t<decltype(type)>, terms>(
        form, reinterpret_cast<uintptr_t>(to) / sizeof *to % kLanes<T>,
        [=](int64_t i, V x, V y) FM_LAMBDA {
          past_cache ? write_vector_pair<true>(to + i, x, y)
                     : write_vector_pair<false>(to + i, x, y);
        },
        [=](int64_t i, V x, int) FM_LAMBDA { write_vector(to + i, x); });
  });
}

// The sum of the form's squares. Unless `gradient` is null, it gets their slopes times `gain`.
template <class T>
__attribute__((noinline)) double add_squares(const LinearForm<T>& form, Dtype dtype, char* gradient,
                                             T gain) {
  using V = Vec<T>;
  // Short runs of additions, so that rounding does not grow with the tile.
  V total{}, sums[2] = {};
  unsigned added = 0;
  const auto tally = [&]() FM_LAMBDA {
    if (++added % 16) return;
    total += sums[0] + sums[1];
    sums[0] = sums[1] = V{};
  };
  with_instance(form, dtype, [&](auto* type, auto terms) FM_LAMBDA {
    const auto to = reinterpret_cast<decltype(type)>(gradient);
    walk<std::remove_pointer_t<decltype(type)>, terms>(
        form, -1,
        [&](int64_t i, V x, V y) FM_LAMBDA {
          sums[0] += x * x;
          sums[1] += y * y;
          tally();
          if (to) write_vector_pair<false>(to + i, (x + x) * gain, (y + y) * gain);
        },
        [&](int64_t i, V x, int seen) FM_LAMBDA {
          sums[0] += iota<V>() < T(seen) ? V{} : x * x;
          tally();
          if (to) write_vector(to + i, (x + x) * gain);
        });
  });
  return spread_sum(total + (sums[0] + sums[1]))[0];
}

}  // namespace
}  // namespace fm
