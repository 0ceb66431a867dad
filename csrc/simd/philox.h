// Philox4x32-10 on several vectors of counters at once.
#pragma once

#include "simd/simd.h"

namespace fm {
namespace {

// Independent Philox states in flight, to hide the multiplier's latency.
constexpr int kChains = 4;
constexpr int kCountersPerDraw = kChains * kLanes<uint64_t>;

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
      word[0] = high_words(product1) ^ (word[1] ^ keys0);
      word[1] = product1;
      word[2] = high_words(product0) ^ (word[3] ^ keys1);
      word[3] = product0;
    }
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
}

}  // namespace
}  // namespace fm
