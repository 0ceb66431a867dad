// Compile-time instances of the commonest passes: sums of a few arrays of one dtype, written out or
// squared and added up. They walk rows in place, and round as the interpreter of block.h does.
#pragma once

#include <algorithm>

#include "elementwise/block.h"

namespace fm {
namespace {

// Within a tile, `count` elements in runs of `run`. A factor has one value for each run.
template <class T>
struct LinearForm {
  int terms, count, run;
  T constant;
  const TileTerm<T>* bound;
  bool has_factors;
  // Within the tile, a whole vector may be read and written at the end of a run, which is faster.
  bool may_overrun;
  int64_t pitches[kMostLinearTerms];  // between the starts of each source's runs
};

template <class T>
FM_INLINE T coefficient_of_run(const TileTerm<T>& term, int run) {
  const T* factors = reinterpret_cast<const T*>(term.factor.data);
  return factors ? term.offset + term.slope * factors[run] : term.offset;
}

// Along each run for which `enter(run, first index in the tile)` holds, calls `pair(index, vector,
// next vector)`, and `part(index, vector, lanes, lanes to write)` for what is left. Long runs begin
// with a `part` too, so that their pairs start where `skew` plus the index is a multiple of a
// vector.
template <class Stored, int Terms, class T, class Enter, class Pair, class Part>
FM_INLINE void walk(const LinearForm<T>& form, int64_t skew, Enter enter, Pair pair, Part part) {
  constexpr int kStep = kLanes<T>;
  const Stored* from[Terms];
  int64_t pitches[Terms];
  Vec<T> gains[Terms];
  const Vec<T> constant = splat<Vec<T>>(form.constant);
  unrolled<Terms>([&](int k) FM_LAMBDA {
    from[k] = reinterpret_cast<const Stored*>(form.bound[k].source.data);
    pitches[k] = form.pitches[k];
    gains[k] = splat<Vec<T>>(form.bound[k].offset);
  });
  const int64_t run = form.run, count = form.count;
  const int64_t last_overrun = form.may_overrun ? count - kStep : -1;
  const auto sum = [&](auto read) FM_LAMBDA {
    Vec<T> total = constant;
    unrolled<Terms>([&](int k) FM_LAMBDA { total += gains[k] * read(from[k]); });
    return opaque(total);  // which keeps reads in rising order, as the prefetcher likes them
  };
  const auto whole = [&](int64_t i) FM_LAMBDA {
    return sum([=](const Stored* row) FM_LAMBDA { return read_vector<T>(row + i); });
  };
  const auto partial = [&](int64_t first, int64_t i, int lanes) FM_LAMBDA {
    if (first + i <= last_overrun) return part(first + i, whole(i), lanes, kStep);
    part(first + i, sum([=](const Stored* row) FM_LAMBDA { return read_lanes<T>(row + i, lanes); }),
         lanes, lanes);
  };
  const bool has_factors = form.has_factors;
  for (int64_t first = 0, index = 0; first < count; first += run, ++index) {
    if (has_factors) {
      unrolled<Terms>([&](int k) FM_LAMBDA {
        gains[k] = splat<Vec<T>>(coefficient_of_run(form.bound[k], index));
      });
    }
    if (enter(index, first)) {
      int64_t i = skew >= 0 && run >= 16 * kStep ? -(skew + first) & (kStep - 1) : 0;
      if (i) partial(first, 0, i);
      for (; i + 2 * kStep <= run; i += 2 * kStep) {
        const Vec<T> x = whole(i), y = whole(i + kStep);
        pair(first + i, x, y);
      }
      for (; i < run; i += kStep) partial(first, i, std::min<int64_t>(run - i, kStep));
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
    if constexpr (kHasLanes<T, std::remove_pointer_t<decltype(type)>>) {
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
        [](int64_t, int64_t) FM_LAMBDA { return true; },
        [=](int64_t i, V x, V y) FM_LAMBDA {
          past_cache ? write_vector_pair<true>(to + i, x, y)
                     : write_vector_pair<false>(to + i, x, y);
        },
        [=](int64_t i, V x, int, int written) FM_LAMBDA { write_lanes(to + i, x, written); });
  });
}

// What multiplies each run's squares and their slopes, and zero where a mask hides the run.
template <class T>
struct RunGains {
  T *of_value, *of_gradient, *mask;
};

// The sum of the form's squares. Unless `gradient` is null, it gets their slopes.
template <class T>
__attribute__((noinline)) double add_squares(const LinearForm<T>& form, Dtype dtype, char* gradient,
                                             RunGains<T> gains) {
  using V = Vec<T>;
  // Short runs of additions, so that rounding does not grow with the tile.
  V total{}, sums[2] = {}, weight{}, gain{};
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
        [&](int64_t run, int64_t first) FM_LAMBDA {
          weight = splat<V>(gains.of_value[run]);
          gain = splat<V>(gains.of_gradient[run]);
          if (gains.mask[run] != 0) return true;
          if (to) std::memset(to + first, 0, form.run * sizeof *to);
          return false;
        },
        [&](int64_t i, V x, V y) FM_LAMBDA {
          sums[0] += x * weight * x;
          sums[1] += y * weight * y;
          tally();
          if (to) write_vector_pair<false>(to + i, (x + x) * gain, (y + y) * gain);
        },
        [&](int64_t i, V x, int lanes, int written) FM_LAMBDA {
          sums[0] += iota<V>() < T(lanes) ? x * weight * x : V{};
          tally();
          if (to) write_lanes(to + i, (x + x) * gain, written);
        });
  });
  return spread_sum(total + (sums[0] + sums[1]))[0];
}

// Multiplies each of `gains` by the value in its run of a form whose operands have one for each.
template <class T>
void multiply_by_runs(const TileForm<T>& form, int runs, T* gains) {
  for (int i = 0; i < runs; i += kLanes<T>) {
    const auto at = [i](const Stream& stream, T absent) FM_LAMBDA {
      return stream.data ? load<Vec<T>>(stream.data + i * sizeof(T)) : splat<Vec<T>>(absent);
    };
    Vec<T> value = splat<Vec<T>>(form.constant);
    for (const TileTerm<T>* term = form.begin; term != form.end; ++term) {
      value += (term->offset + term->slope * at(term->factor, 0)) * at(term->source, term->gain);
    }
    store(gains + i, load<Vec<T>>(gains + i) * value);
  }
}

}  // namespace
}  // namespace fm
