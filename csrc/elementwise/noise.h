// Counter-based normal noise: Philox4x32-10, then Box-Muller on each pair of its words.
// docs/noise.md defines the stream; stored seeds depend on it.
#pragma once

#include "simd/philox.h"
#include "simd/series.h"

namespace fm {
namespace {

constexpr int kValuesPerDraw = 4 * kCountersPerDraw;

// As many lanes as there are words, also where T is double.
template <class T>
using Normals = Vec<T, kLanes<float>>;

// The radius of Box-Muller, sqrt(-2 log u).
template <class T>
FM_INLINE Normals<T> radius_of(Words words) {
  using V = Normals<T>;
  constexpr auto kLog = logarithm_series<std::is_same_v<T, float> ? 4 : 10>();
  constexpr int32_t kRootHalfBits = 0x3F3504F3;
  // u = mantissa * 2^exponent, with the mantissa between sqrt(1/2) and sqrt(2).
  const Ints bits = (Ints) __builtin_convertvector((Ints)(words >> 1 | 1), Floats);
  const Ints shifted = bits - (kRootHalfBits + (31 << 23));
  const V exponent = __builtin_convertvector(shifted >> 23, V);
  const V mantissa = __builtin_convertvector((Floats)((shifted & 0x7FFFFF) + kRootHalfBits), V);
  const V s = (mantissa - 1) / (mantissa + 1);
  return sqrt(s * polynomial(kLog, s * s) + exponent * T(-2 * kLn2));
}

// Writes the cosine and the sine of each word's angle, times its radius.
template <class T>
FM_INLINE void write_turned(Normals<T> radius, Words words, T* out) {
  using V = Normals<T>;
  constexpr bool kFloat = std::is_same_v<T, float>;
  constexpr auto kSin = trigonometric_series<kFloat ? 6 : 11, 1>();
  constexpr auto kCos = trigonometric_series<kFloat ? 7 : 11, 0>();
  // Dropping the top bit folds the angle into [-pi/2, pi/2); a half turn flips both signs.
  const Words folded = words << 1;
  const V angle = __builtin_convertvector((Ints)folded, V) * T(3.141592653589793 * 0x1p-32);
  const Words flip = (words ^ folded) & 0x80000000;
  if constexpr (kFloat) {
    radius = (V)((Words)radius ^ flip);
  } else {
    radius *= __builtin_convertvector((Ints)flip >> 31 | 1, V);
  }
  const V first = radius * polynomial(kCos, angle * angle);
  const V second = radius * angle * polynomial(kSin, angle * angle);
  store(out, shuffle<Interleave<0>>(first, second));
  store(out + kLanes<float>, shuffle<Interleave<1>>(first, second));
}

// Writes `count` values, rounded up to whole draws: four for each counter. `counters(i)` gives a
// vector of those from the i-th on. `meanwhile(i)` is called before the draw from the i-th value.
// The three loops work in place. As one, their chains are too long for the processor to overlap.
template <class T, class Counters, class Meanwhile>
FM_INLINE void draw(uint64_t seed, Counters counters, int count, T* out, Meanwhile meanwhile) {
  constexpr int kHalf = kLanes<float>;
  for (int first = 0; first < count; first += kValuesPerDraw) {
    meanwhile(first);
    PhiloxState states[kChains];
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain) {
      const Longs counter = counters(first / 4 + chain * kLanes<uint64_t>);
      states[chain] = {{counter, high_words(counter), Longs{}, Longs{}}};
    }
    philox(states, seed);
    T* to = out + first;
#pragma GCC unroll 4
    for (const auto& [word] : states) {
      store(to, shuffle<EvenLanes>((Words)word[0], (Words)word[2]));
      store(to + kHalf, shuffle<EvenLanes>((Words)word[1], (Words)word[3]));
      to += 2 * kHalf;
    }
  }
  for (T* at = out; at < out + count; at += 2 * kHalf) store(at, radius_of<T>(load<Words>(at)));
  for (T* at = out; at < out + count; at += 2 * kHalf) {
    write_turned(load<Normals<T>>(at), load<Words>(at + kHalf), at);
  }
}

}  // namespace
}  // namespace fm
