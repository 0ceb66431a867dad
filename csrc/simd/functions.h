// Elementary functions on vectors, to a few units in the last place.
#pragma once

#include <limits>

#include "simd/series.h"

namespace fm {
namespace {

// 2^x, where that is a normal number.
template <class V>
FM_INLINE V exp2_in_range(V x) {
  using T = Lane<V>;
  constexpr auto kSeries = power_of_two_series<std::is_same_v<T, float> ? 7 : 14>();
  constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
  // Adding this rounds to an integer, and leaves that plus the exponent's bias in the low bits.
  constexpr T kRounder = T(3LL << (kMantissaBits - 1)) + std::numeric_limits<T>::max_exponent - 1;
  using Bits = Vec<std::conditional_t<std::is_same_v<T, float>, uint32_t, uint64_t>>;
  const V shifted = x + kRounder;
  return polynomial(kSeries, x - (shifted - kRounder)) * (V)((Bits)shifted << kMantissaBits);
}

template <class T>
constexpr T kInfinite = std::numeric_limits<T>::infinity();
constexpr double kLog2E = 1 / kLn2;

// 2^x for x <= 0. It is 0 where products with it would be subnormal, which is slow, and keeps NaN.
template <class V>
FM_INLINE V weight_of(V x) {
  using T = Lane<V>;
  return x < T(std::is_same_v<T, float> ? -100 : -900) ? V{} : exp2_in_range(x);
}

struct VectorMath {
  using V = Vec<double>;

  static FM_INLINE V absolute(V x) { return abs(x); }
  static FM_INLINE V sqrt(V x) { return fm::sqrt(x); }
  static FM_INLINE V single(V x) {
    return __builtin_convertvector(__builtin_convertvector(x, Vec<float, kLanes<double>>), V);
  }

  static FM_INLINE V exp(V x) {
    const auto [whole, rest] = split_exponential(x);
    // Two factors, since 2^whole alone may be out of range where the result is not.
    const V half = nearest(0.5 * whole);
    return (1 + rest) * two_to(half) * two_to(whole - half);
  }

  static FM_INLINE V expm1(V x) {
    const auto [whole, rest] = split_exponential(x);
    return whole == 0 ? rest : exp(x) - 1;
  }

  static FM_INLINE V log(V x) {
    constexpr auto kSeries = logarithm_series<11>();
    constexpr uint64_t kRootHalfBits = 0x3FE6A09E667F3BCD, kMantissa = (1ULL << 52) - 1;
    const auto subnormal = x < std::numeric_limits<double>::min();
    // x = mantissa * 2^exponent, with the mantissa between sqrt(1/2) and sqrt(2).
    const Longs shifted = (Longs)(subnormal ? x * 0x1p54 : x) + ((1023ULL << 52) - kRootHalfBits);
    const V biased = (V)(shifted >> 52 | (Longs)splat<V>(0x1p52)) - 0x1p52;
    const V exponent = biased - (subnormal ? splat<V>(1023 + 54) : splat<V>(1023));
    const V mantissa = (V)((shifted & kMantissa) + kRootHalfBits);
    const V s = (mantissa - 1) / (mantissa + 1);
    const V value = exponent * kLn2 - 0.5 * s * polynomial(kSeries, s * s);
    return x == 0 ? splat<V>(-kInfinity) : x < 0 ? splat<V>(kNan) : x < kInfinity ? value : x;
  }

  static FM_INLINE V power(V x, V exponent) {
    const V size = exp(exponent * log(abs(x)));
    const V of_negative = nearest(exponent) == exponent ? flip_if_odd(size, exponent) : V{} + kNan;
    return exponent == 0 ? splat<V>(1) : x < 0 ? of_negative : size;
  }

  static FM_INLINE V sin_pi(V x) {
    constexpr auto kSeries = trigonometric_series<11, 1>();
    const V turns = nearest(x), angle = (x - turns) * 3.141592653589793;
    return flip_if_odd(angle * polynomial(kSeries, angle * angle), turns);
  }

 private:
  static constexpr double kInfinity = std::numeric_limits<double>::infinity();
  static constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  // Adding this rounds to an integer, and leaves that in the low bits.
  static constexpr double kRounder = 0x1.8p52;

  static FM_INLINE V nearest(V x) { return (x + kRounder) - kRounder; }
  static FM_INLINE V two_to(V whole) { return (V)((Longs)(whole + (kRounder + 1023)) << 52); }
  static FM_INLINE V flip_if_odd(V x, V whole) {
    return (V)((Longs)x ^ (Longs)(whole + kRounder) << 63);
  }

  // e^x = 2^whole (1 + rest).
  static FM_INLINE std::pair<V, V> split_exponential(V x) {
    constexpr auto kSeries = exponential_series<13>();
    // The first part has 29 bits, so its product with `whole` is exact.
    constexpr double kLn2High = 0x1.62e42ffp-1, kLn2Low = -0x1.718432a1b0e26p-35;
    x = min(splat<V>(750), max(splat<V>(-750), x));
    const V whole = nearest(x * (1 / kLn2)), r = (x - whole * kLn2High) - whole * kLn2Low;
    return {whole, r * polynomial(kSeries, r)};
  }
};

}  // namespace
}  // namespace fm
