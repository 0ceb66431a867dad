// What each op makes of its forms. fmkernels/backends/reference.py is the specification.
#pragma once

#include "kernels/block.h"

namespace fm {
namespace {

struct Combine {
  template <class Cursor>
  static FM_INLINE void apply(const Cursor& at) {
    const int outputs = at.plan.results.size();
    if (outputs == 1) return at.emit(0, at.form(at.plan.results[0]));
    // Every read comes before the first write, because an output may be an operand.
    Block<typename Cursor::Value> forms[kMaxForms];
    for (int k = 0; k < at.plan.form_count; ++k) forms[k] = at.form(k);
    for (int k = 0; k < outputs; ++k) at.emit(k, forms[at.plan.results[k]]);
  }
};

struct Squared {
  template <class V>
  static FM_INLINE V value(V residual, V) {
    return residual * residual;
  }
  template <class V>
  static FM_INLINE V slope(V residual, V) {
    return residual + residual;
  }
};

struct Absolute {
  template <class V>
  static FM_INLINE V value(V residual, V) {
    return abs(residual);
  }
  template <class V>
  static FM_INLINE V slope(V residual, V) {
    return residual > 0 ? splat<V>(1) : residual < 0 ? splat<V>(-1) : V{};
  }
};

struct Huber {
  template <class V>
  static FM_INLINE V value(V residual, V c) {
    const V square = residual * residual, root = sqrt(square + c * c);
    return 2 * c * (square >= c * c ? root - c : square / (root + c));
  }
  template <class V>
  static FM_INLINE V slope(V residual, V c) {
    const V root = sqrt(residual * residual + c * c);
    return root == 0 ? V{} : 2 * c * residual / root;
  }
};

template <class Penalty>
struct Loss {
  enum Form { kResidual, kWeight, kMask, kConstant, kDerivative, kUpstream };
  enum Result { kValue, kGradient };

  template <class Cursor>
  static FM_INLINE void apply(const Cursor& at) {
    using T = typename Cursor::Value;
    using V = Vec<T>;
    const Block<T> residual = at.form(kResidual);
    const Block<T> constant = std::is_same_v<Penalty, Huber> ? at.form(kConstant) : Block<T>{};
    const auto value = [](V r, V c) FM_LAMBDA { return Penalty::value(r, c); };
    const auto slope = [](V r, V c) FM_LAMBDA { return Penalty::slope(r, c); };
    for (size_t k = 0; k < at.plan.results.size(); ++k) {
      const bool gradient = at.plan.results[k] == kGradient;
      Block<T> result =
          gradient ? map<T>(slope, residual, constant) : map<T>(value, residual, constant);
      T gain = 1;
      const auto multiply = [&](int form) FM_LAMBDA {
        if (at.is_constant(form)) {
          gain *= at.constant(form);
        } else {
          result = map<T>([](V a, V b) FM_LAMBDA { return a * b; }, result, at.form(form));
        }
      };
      multiply(kWeight);
      multiply(kUpstream);
      if (gradient) multiply(kDerivative);
      if (at.is_constant(kMask) && at.constant(kMask) != 0) {
        gain *= at.constant(kMask);
        at.emit(k, map<T>([gain](V x) FM_LAMBDA { return x * gain; }, result));
      } else {
        const auto select = [gain](V x, V m) FM_LAMBDA { return m == 0 ? V{} : x * m * gain; };
        at.emit(k, map<T>(select, result, at.form(kMask)));
      }
    }
  }
};

struct Moments {
  enum Form { kFirst, kSecond, kMask };
  static constexpr int kSecondItself = 6;

  template <class Cursor>
  static FM_INLINE void apply(const Cursor& at) {
    using T = typename Cursor::Value;
    using V = Vec<T>;
    // Each moment is the product of two of 1, p and q.
    constexpr int kFactors[][2] = {{0, 0}, {0, 1}, {0, 2}, {1, 1}, {1, 2}, {2, 2}};
    const Block<T> factors[] = {filled<T>(1), at.form(kFirst), at.form(kSecond)};
    const Block<T> mask = at.form(kMask);
    const auto product = [](V a, V b, V m) FM_LAMBDA { return m == 0 ? V{} : a * b * m; };
    for (size_t k = 0; k < at.plan.results.size(); ++k) {
      const int result = at.plan.results[k];
      if (result == kSecondItself) {
        at.emit(k, factors[2]);
      } else {
        const auto [a, b] = kFactors[result];
        at.emit(k, map<T>(product, factors[a], factors[b], mask));
      }
    }
  }
};

struct ScaledError {
  enum Form { kError, kBefore, kAfter, kAbsoluteTolerance, kRelativeTolerance, kAside };

  template <class Cursor>
  static FM_INLINE void apply(const Cursor& at) {
    using T = typename Cursor::Value;
    using V = Vec<T>;
    const auto squared_ratio = [](V error, V before, V after, V atol, V rtol) FM_LAMBDA {
      const V ratio = error / (atol + rtol * max(abs(before), abs(after)));
      return ratio * ratio;
    };
    for (size_t k = 0; k < at.plan.results.size(); ++k) {
      at.emit(k, at.plan.results[k] != 0
                     ? at.form(kAside)
                     : map<T>(squared_ratio, at.form(kError), at.form(kBefore), at.form(kAfter),
                              at.form(kAbsoluteTolerance), at.form(kRelativeTolerance)));
    }
  }
};

struct Carry {
  enum Form { kRounded, kExact, kGain, kRest };

  template <class Cursor>
  static FM_INLINE void apply(const Cursor& at) {
    using T = typename Cursor::Value;
    using V = Vec<T>;
    const Dtype dtype = at.plan.arrays[0].dtype;
    const auto step = [dtype](V rounded, V exact, V gain, V rest) FM_LAMBDA {
      return gain * (round_to(dtype, exact) == rounded ? exact : rounded) + rest;
    };
    const Block<T> result =
        map<T>(step, at.form(kRounded), at.form(kExact), at.form(kGain), at.form(kRest));
    for (size_t k = 0; k < at.plan.results.size(); ++k) at.emit(k, result);
  }
};

template <class Action>
FM_INLINE void with_formula(Formula formula, Action action) {
  switch (formula) {
    case Formula::kCombine:
      return action(Combine{});
    case Formula::kSquared:
      return action(Loss<Squared>{});
    case Formula::kAbsolute:
      return action(Loss<Absolute>{});
    case Formula::kHuber:
      return action(Loss<Huber>{});
    case Formula::kMoments:
      return action(Moments{});
    case Formula::kScaledError:
      return action(ScaledError{});
    case Formula::kCarry:
      return action(Carry{});
  }
}

}  // namespace
}  // namespace fm
