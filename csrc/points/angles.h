// Functions of angles on vectors, which are smooth where the usual formulas divide zero by zero.
#pragma once

#include <limits>

#include "simd/series.h"

namespace fm {
namespace {

constexpr double kPi = 3.141592653589793;

template <class V>
constexpr bool kIsFloat = std::is_same_v<Lane<V>, float>;

template <class V>
FM_INLINE V nearest_even(V x) {
  constexpr Lane<V> kRounder = kIsFloat<V> ? 0x1.8p23 : 0x1.8p52;
  return (x + kRounder) - kRounder;
}

// Halves go up.
template <class V>
FM_INLINE V nearest_integer(V x) {
  const V even = nearest_even(x);
  return x - even == 0.5 ? even + 1 : even;
}

// x - count * pi, with pi in two parts of which the first has few bits.
template <class V>
FM_INLINE V less_half_turns(V x, V count) {
  using T = Lane<V>;
  return (x - count * T(3.140625)) - count * T(9.676535897932385e-4);
}

// In [-pi, pi), up to rounding.
template <class V>
FM_INLINE V centred_angle(V x) {
  return less_half_turns(x, 2 * nearest_integer(x * Lane<V>(0.5 / kPi)));
}

// In [0, 2 pi).
template <class V>
FM_INLINE V wrapped_angle(V x) {
  constexpr Lane<V> kTurn = 2 * kPi;
  const V turns = nearest_even(x * Lane<V>(0.5 / kPi) - Lane<V>(0.5));
  const V rest = less_half_turns(x, turns + turns), turned = rest < 0 ? rest + kTurn : rest;
  return turned >= kTurn ? V{} : turned;
}

template <class V>
struct Turn {
  V cos, sinc;

  // Of the angle whose square is given.
  FM_INLINE explicit Turn(V square) {
    constexpr auto kSin = trigonometric_series<kIsFloat<V> ? 7 : 11, 1>();
    constexpr auto kCos = trigonometric_series<kIsFloat<V> ? 7 : 12, 0>();
    const V angle = sqrt(square), count = nearest_even(angle * Lane<V>(1 / kPi));
    const V rest = less_half_turns(angle, count), half = Lane<V>(0.5) * count;
    const V sign = nearest_even(half) == half ? splat<V>(1) : splat<V>(-1);
    cos = sign * polynomial(kCos, rest * rest);
    sinc = (count == 0 ? sign : sign * rest / angle) * polynomial(kSin, rest * rest);
  }
};

// For y and x that are not negative.
template <class V>
FM_INLINE V arctangent(V y, V x) {
  using T = Lane<V>;
  constexpr auto kSeries = arctangent_series<kIsFloat<V> ? 9 : 21>();
  const V low = min(x, y), high = max(y, x);
  const auto far = low > T(0.41421356) * high;
  const V ratio = (far ? low - high : low) / (far ? low + high : high);
  const V angle = ratio * polynomial(kSeries, ratio * ratio) + (far ? splat<V>(kPi / 4) : V{});
  return y > x ? T(kPi / 2) - angle : angle;
}

// What the derivative of a logarithm needs of an angle, from its squared sine and its cosine.
template <class V>
struct Stretch {
  V gain;  // angle / sin
  V bend;  // (1 - angle cot) / sin^2, which is only ever multiplied by the sine

  FM_INLINE Stretch(V square, V cos) {
    using T = Lane<V>;
    const V sin = sqrt(square), acute = arctangent(sin, abs(cos)), inverse = 1 / sin;
    const auto small = (square < T(kIsFloat<V> ? 1e-3 : 1e-8)) & (cos > 0);
    gain = small ? 1 + square * T(1.0 / 6) : (cos < 0 ? T(kPi) - acute : acute) * inverse;
    bend = small ? T(1.0 / 3) + square * T(2.0 / 15) : (1 - gain * cos) * (inverse * inverse);
  }
};

}  // namespace
}  // namespace fm
