// Counter-based normal noise: Philox4x32-10, then Box-Muller on each pair of its words.
// docs/noise.md defines the stream; stored seeds depend on it.
#pragma once

#include "kernels/series.h"

namespace fm {
namespace {

// Independent Philox states in flight, to hide the multiplier's latency.
constexpr int kChains = kVectorBytes == 64 ? 4 : 2;
constexpr int kCountersPerDraw = kChains * kLanes<uint64_t>;
constexpr int kValuesPerDraw = 4 * kCountersPerDraw;

// Each word sits in the low half of a 64-bit lane, where the multiplier wants it. The high halves
// hold leftovers that nothing reads.
struct PhiloxState {
  Longs word[4];
};

FM_INLINE Longs high_words(Longs value) {
  return (Longs)shuffle<Swap<1>>((Words)value, (Words)value);
}

FM_INLINE void philox(PhiloxState (&states)[kChains], uint64_t seed) {
  uint32_t key0 = seed, key1 = seed >> 32;
#pragma GCC unroll 10
  for (int round = 0; round < 10; ++round) {
    const Longs keys0 = (Longs)splat<Words>(key0), keys1 = (Longs)splat<Words>(key1);
#pragma GCC unroll 4
    for (auto& [word] : states) {
      const Longs product0 = multiply_low_words(word[0], 0xD2511F53);
      const Longs product1 = multiply_low_words(word[2], 0xCD9E8D57);
      word[0] = high_words(product1) ^ word[1] ^ keys0;
      word[1] = product1;
      word[2] = high_words(product0) ^ word[3] ^ keys1;
      word[3] = product0;
    }
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
}

// Writes two normal values for each lane of the words.
template <class T>
FM_INLINE void box_muller(Words radius_words, Words angle_words, T* out) {
  using V = Vec<T, kLanes<float>>;
  constexpr bool kFloat = std::is_same_v<T, float>;
  constexpr auto kLog = logarithm_series<kFloat ? 4 : 10>();
  constexpr auto kSin = trigonometric_series<kFloat ? 6 : 11, 1>();
  constexpr auto kCos = trigonometric_series<kFloat ? 7 : 11, 0>();
  constexpr int32_t kRootHalfBits = 0x3F3504F3;

  // u = mantissa * 2^exponent, with the mantissa between sqrt(1/2) and sqrt(2).
  const Ints bits = (Ints) __builtin_convertvector((Ints)(radius_words >> 1 | 1), Floats);
  const Ints shifted = bits - (kRootHalfBits + (31 << 23));
  const V exponent = __builtin_convertvector(shifted >> 23, V);
  const V mantissa = __builtin_convertvector((Floats)((shifted & 0x7FFFFF) + kRootHalfBits), V);
  const V s = (mantissa - 1) / (mantissa + 1);
  V radius = sqrt(s * polynomial(kLog, s * s) + exponent * T(-2 * kLn2));

  // Dropping the top bit folds the angle into [-pi/2, pi/2); a half turn flips both signs.
  const Words folded = angle_words << 1;
  const V angle = __builtin_convertvector((Ints)folded, V) * T(3.141592653589793 * 0x1p-32);
  const Words flip = (angle_words ^ folded) & 0x80000000;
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

// Writes the four values of each counter. `counters(i)` gives a vector of them, from the i-th on.
template <class T, class Counters>
FM_INLINE void draw(uint64_t seed, Counters counters, T* out) {
  PhiloxState states[kChains];
#pragma GCC unroll 4
  for (int chain = 0; chain < kChains; ++chain) {
    const Longs counter = counters(chain * kLanes<uint64_t>);
    states[chain] = {{counter, high_words(counter), Longs{}, Longs{}}};
  }
  philox(states, seed);
#pragma GCC unroll 4
  for (const auto& [word] : states) {
    box_muller(shuffle<EvenLanes>((Words)word[0], (Words)word[2]),
               shuffle<EvenLanes>((Words)word[1], (Words)word[3]), out);
    out += 2 * kLanes<float>;
  }
}

}  // namespace
}  // namespace fm
