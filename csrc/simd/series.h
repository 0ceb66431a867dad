// Power series, with as many terms as the precision needs.
#pragma once

#include <array>

#include "simd/simd.h"

namespace fm {
namespace {

constexpr double kLn2 = 0.6931471805599453;

// Taylor coefficients, in x^2, of sin(x) / x (Odd = 1) or cos(x) (Odd = 0).
template <int Terms, int Odd>
constexpr std::array<double, Terms> trigonometric_series() {
  std::array<double, Terms> series{1};
  for (int k = 1; k < Terms; ++k) series[k] = -series[k - 1] / ((2 * k + Odd) * (2 * k + Odd - 1));
  return series;
}

// Taylor coefficients, in s^2, of -2 log((1 + s) / (1 - s)) / s.
template <int Terms>
constexpr std::array<double, Terms> logarithm_series() {
  std::array<double, Terms> series{};
  for (int k = 0; k < Terms; ++k) series[k] = -4.0 / (2 * k + 1);
  return series;
}

// Taylor coefficients, in x^2, of atan(x) / x.
template <int Terms>
constexpr std::array<double, Terms> arctangent_series() {
  std::array<double, Terms> series{};
  for (int k = 0; k < Terms; ++k) series[k] = (k % 2 ? -1.0 : 1.0) / (2 * k + 1);
  return series;
}

// Taylor coefficients of (e^x - 1) / x.
template <int Terms>
constexpr std::array<double, Terms> exponential_series() {
  std::array<double, Terms> series{1};
  for (int k = 1; k < Terms; ++k) series[k] = series[k - 1] / (k + 1);
  return series;
}

// Taylor coefficients of 2^x.
template <int Terms>
constexpr std::array<double, Terms> power_of_two_series() {
  std::array<double, Terms> series{1};
  for (int k = 1; k < Terms; ++k) series[k] = series[k - 1] * kLn2 / k;
  return series;
}

template <class V, size_t Terms>
FM_INLINE V polynomial(const std::array<double, Terms>& series, V x) {
  V sum = splat<V>(series[Terms - 1]);
#pragma GCC unroll 16
  for (int k = Terms - 2; k >= 0; --k) sum = sum * x + Lane<V>(series[k]);
  return sum;
}

}  // namespace
}  // namespace fm
