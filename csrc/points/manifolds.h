// The geometry of each manifold, on a vector of points: an array with a vector for each coordinate.
// fmkernels/_kernels/points/reference.py is the specification.
//
// `settle` turns a stored point into the form that the rest take, in place, and returns its squared
// distance from the manifold. `store` turns that back. Results replace the arguments named first.
#pragma once

#include "points/angles.h"

namespace fm {
namespace {

// Dims is 0 where it is known only at run time.
template <class V, int Dims>
struct Coordinates {
  static constexpr int kDims = Dims;
  int given_dims;

  FM_INLINE int dims() const { return Dims ? Dims : given_dims; }
  FM_INLINE int tangent_dims() const { return dims(); }

  template <class Action>
  FM_INLINE void each(Action action) const {
    if constexpr (Dims) return unrolled<Dims>(action);
    for (int d = 0; d < given_dims; ++d) action(d);
  }

  FM_INLINE V dot(const V* a, const V* b) const {
    V sum{};
    if constexpr (Dims) {
      each([&](int d) FM_LAMBDA { sum += a[d] * b[d]; });
      return sum;
    }
    // In blocks, so that rounding does not grow with the length.
    for (int first = 0; first < given_dims; first += 64) {
      V part{};
      for (int d = first; d < std::min(first + 64, given_dims); ++d) part += a[d] * b[d];
      sum += part;
    }
    return sum;
  }

  FM_INLINE void scale(V* x, V factor) const {
    each([&](int d) FM_LAMBDA { x[d] *= factor; });
  }

  FM_INLINE void store(V*) const {}
};

template <class V, int Dims>
struct Sphere : Coordinates<V, Dims> {
  using T = Lane<V>;
  using Base = Coordinates<V, Dims>;
  using Base::dot, Base::each, Base::scale;

  FM_INLINE V settle(V* x) const {
    const V length = sqrt(dot(x, x));
    scale(x, 1 / length);
    return (length - 1) * (length - 1);
  }

  FM_INLINE void project(V* x) const {
    V largest{};
    each([&](int d) FM_LAMBDA { largest = max(largest, abs(x[d])); });
    x[0] = largest == 0 ? splat<V>(1) : x[0];
    largest = largest == 0 ? splat<V>(1) : largest;
    each([&](int d) FM_LAMBDA { x[d] /= largest; });
    settle(x);
  }

  FM_INLINE void from_normal(V* x) const { project(x); }

  FM_INLINE void tangent(V* u, const V* x) const {
    const V along = dot(u, x);
    each([&](int d) FM_LAMBDA { u[d] -= along * x[d]; });
  }

  FM_INLINE void log(V* y, const V* x) const {
    // The shorter of y - x and y + x has y's tangent part, to more digits.
    const auto beyond = dot(x, y) < 0;
    each([&](int d) FM_LAMBDA { y[d] = beyond ? y[d] + x[d] : y[d] - x[d]; });
    const V square = dot(y, y), chord = sqrt(square), other = sqrt(4 - square);
    const V angle = 2 * arctangent(beyond ? other : chord, beyond ? chord : other);
    const auto opposite = beyond & (chord < 8 * std::numeric_limits<T>::epsilon());
    if (__builtin_expect(any_lane(opposite), false)) {
      each([&](int d) FM_LAMBDA { y[d] = opposite ? V{} : y[d]; });
      y[0] = opposite & (abs(x[0]) < T(0.7)) ? splat<V>(1) : y[0];
      y[1] = opposite & (abs(x[0]) >= T(0.7)) ? splat<V>(1) : y[1];
    }
    tangent(y, x);
    const V length = sqrt(dot(y, y));
    scale(y, length == 0 ? splat<V>(1) : angle / length);
  }

  // Follows u for the time `share`, and carries u along.
  FM_INLINE void move(V* x, V* u, V share) const {
    const V square = dot(u, u);
    const Turn<V> turn(share * share * square);
    const V forward = share * turn.sinc, back = forward * square;
    each([&](int d) FM_LAMBDA {
      const V start = x[d];
      x[d] = turn.cos * start + forward * u[d];
      u[d] = turn.cos * u[d] - back * start;
    });
  }

  // For a tangent v at y, the rate of log(x, y).
  FM_INLINE void pull_back(V* y, const V* x, const V* v) const {
    const V cos = dot(x, y), along = dot(v, x);
    each([&](int d) FM_LAMBDA { y[d] -= cos * x[d]; });
    const Stretch<V> stretch(dot(y, y), cos);
    each([&](int d) FM_LAMBDA {
      y[d] = stretch.gain * (v[d] - along * x[d]) - along * stretch.bend * y[d];
    });
  }
};

template <class V, int Dims>
struct Torus : Coordinates<V, Dims> {
  using Coordinates<V, Dims>::each;

  FM_INLINE V settle(V*) const { return V{}; }
  FM_INLINE void project(V*) const {}
  FM_INLINE void from_normal(V* x) const {
    each([&](int d) FM_LAMBDA { x[d] = (x[d] - nearest_even(x[d])) * Lane<V>(2 * kPi); });
  }
  FM_INLINE void store(V* x) const {
    each([&](int d) FM_LAMBDA { x[d] = wrapped_angle(x[d]); });
  }
  FM_INLINE void tangent(V*, const V*) const {}
  FM_INLINE void log(V* y, const V* x) const {
    each([&](int d) FM_LAMBDA { y[d] = centred_angle(y[d] - x[d]); });
  }
  FM_INLINE void move(V* x, V* u, V share) const {
    each([&](int d) FM_LAMBDA { x[d] += share * u[d]; });
  }
  FM_INLINE void pull_back(V* y, const V*, const V* v) const {
    each([&](int d) FM_LAMBDA { y[d] = v[d]; });
  }
};

// A settled point is a unit quaternion, with its real part first.
template <class V>
struct Rotations {
  using T = Lane<V>;
  static constexpr int kDims = 9;
  static constexpr int kSquarings = kIsFloat<V> ? 16 : 24;
  static constexpr Coordinates<V, 3> kVectors{};
  static constexpr Sphere<V, 4> kQuaternions{};
  int given_dims;

  FM_INLINE int dims() const { return 9; }
  FM_INLINE int tangent_dims() const { return 3; }

  FM_INLINE V settle(V* x) const {
    V outer[4][4], rebuilt[9], distance{};
    outer_square(x, splat<V>(1), outer);
    largest_row(outer, rebuilt);
    V quaternion[4] = {rebuilt[0], rebuilt[1], rebuilt[2], rebuilt[3]};
    store(rebuilt);
    unrolled<9>([&](int k) FM_LAMBDA { distance += (x[k] - rebuilt[k]) * (x[k] - rebuilt[k]); });
    unrolled<4>([&](int k) FM_LAMBDA { x[k] = quaternion[k]; });
    return distance;
  }

  // The nearest rotation's quaternion is the first eigenvector of `outer_square`.
  FM_INLINE void project(V* x) const {
    V outer[4][4], squared[4][4];
    V largest{};
    unrolled<9>([&](int k) FM_LAMBDA { largest = max(abs(x[k]), largest); });
    for (int k : {0, 4, 8}) x[k] += largest == 0 ? splat<V>(1) : V{};
    Sphere<V, 9>{}.project(x);
    outer_square(x, splat<V>(1.75), outer);
    for (int round = 0; round < kSquarings; ++round) {
      const V shrink = 1 / ((outer[0][0] + outer[1][1]) + (outer[2][2] + outer[3][3]));
      unrolled<16>([&](int k) FM_LAMBDA {
        const int i = std::min(k / 4, k % 4), j = std::max(k / 4, k % 4);
        squared[k / 4][k % 4] = kQuaternions.dot(outer[i], outer[j]) * (shrink * shrink);
      });
      unrolled<16>([&](int k) FM_LAMBDA { outer[k / 4][k % 4] = squared[k / 4][k % 4]; });
    }
    largest_row(outer, x);
  }

  FM_INLINE void from_normal(V* x) const { kQuaternions.project(x); }

  FM_INLINE void store(V* q) const {
    const V w = q[0], x = q[1], y = q[2], z = q[3];
    const V matrix[] = {1 - 2 * (y * y + z * z), 2 * (x * y - w * z),     2 * (x * z + w * y),
                        2 * (x * y + w * z),     1 - 2 * (x * x + z * z), 2 * (y * z - w * x),
                        2 * (x * z - w * y),     2 * (y * z + w * x),     1 - 2 * (x * x + y * y)};
    unrolled<9>([&](int k) FM_LAMBDA { q[k] = matrix[k]; });
  }

  FM_INLINE void tangent(V*, const V*) const {}

  FM_INLINE void log(V* y, const V* x) const {
    const V cos = between(y, x), length = sqrt(kVectors.dot(y, y));
    kVectors.scale(y, length == 0 ? splat<V>(2) : 2 * arctangent(length, cos) / length);
  }

  FM_INLINE void move(V* x, V* u, V share) const {
    const V half = T(0.5) * share, real = x[0];
    const Turn<V> turn(half * half * kVectors.dot(u, u));
    const V gain = half * turn.sinc;
    V turned[3];
    cross(x + 1, u, turned);
    x[0] = turn.cos * real - gain * kVectors.dot(x + 1, u);
    unrolled<3>([&](int k) FM_LAMBDA {
      x[k + 1] = turn.cos * x[k + 1] + gain * (real * u[k] + turned[k]);
    });
  }

  FM_INLINE void pull_back(V* y, const V* x, const V* v) const {
    const V cos = between(y, x);
    const Stretch<V> stretch(kVectors.dot(y, y), cos);
    V once[3], twice[3];
    cross(y, v, once);
    cross(y, once, twice);
    unrolled<3>([&](int k)
                    FM_LAMBDA { y[k] = v[k] + stretch.gain * once[k] + stretch.bend * twice[k]; });
  }

 private:
  // conj(x) y with a real part that is not negative, which it returns. It is taken from y - x, so
  // that the vector part is zero where they are equal.
  static FM_INLINE V between(V* y, const V* x) {
    const V real = kQuaternions.dot(x, y);
    V change[4], turned[3];
    unrolled<4>([&](int k) FM_LAMBDA { change[k] = (real < 0 ? -y[k] : y[k]) - x[k]; });
    cross(x + 1, change + 1, turned);
    unrolled<3>([&](int k)
                    FM_LAMBDA { y[k] = x[0] * change[k + 1] - change[0] * x[k + 1] - turned[k]; });
    return abs(real);
  }

  static FM_INLINE void cross(const V* a, const V* b, V* out) {
    unrolled<3>([&](int k) FM_LAMBDA {
      out[k] = a[(k + 1) % 3] * b[(k + 2) % 3] - a[(k + 2) % 3] * b[(k + 1) % 3];
    });
  }

  // For the rotation of a unit quaternion q, and a `shift` of 1, this is 4 q q^T.
  static FM_INLINE void outer_square(const V* m, V shift, V (&out)[4][4]) {
    const V trace = m[0] + m[4] + m[8];
    out[0][0] = shift + trace;
    unrolled<3>([&](int k) FM_LAMBDA {
      const int i = (k + 1) % 3, j = (k + 2) % 3;
      out[k + 1][k + 1] = shift + 2 * m[4 * k] - trace;
      out[0][k + 1] = out[k + 1][0] = m[3 * j + i] - m[3 * i + j];
      out[i + 1][j + 1] = out[j + 1][i + 1] = m[3 * j + i] + m[3 * i + j];
    });
  }

  static FM_INLINE void largest_row(const V (&outer)[4][4], V* q) {
    V pivot = outer[0][0];
    unrolled<4>([&](int k) FM_LAMBDA { q[k] = outer[0][k]; });
    unrolled<3>([&](int row) FM_LAMBDA {
      const auto larger = outer[row + 1][row + 1] > pivot;
      pivot = larger ? outer[row + 1][row + 1] : pivot;
      unrolled<4>([&](int k) FM_LAMBDA { q[k] = larger ? outer[row + 1][k] : q[k]; });
    });
    kQuaternions.settle(q);
  }
};

}  // namespace
}  // namespace fm
