// What each op makes of its forms. fmkernels/_kernels/elementwise/reference.py is the
// specification.
#pragma once

#include "elementwise/block.h"

namespace fm {
namespace {

struct WithoutNotes {
  template <class T>
  struct Notes {
    explicit Notes(const Tile<T>&) {}
  };
};

struct Combine : WithoutNotes {
  template <class Cursor, class T>
  static FM_INLINE void apply(const Cursor& at, const Notes<T>&) {
    for (int k = 0; k < at.outputs;) {
      const int result = at.results[k];
      const Block<T> form = at.form(result);
      do {
        at.emit(k, form);
      } while (++k < at.outputs && at.results[k] == result);
    }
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
  enum Form { kResidual, kWeight, kMask, kConstant, kScale, kDerivative };
  enum Result { kValue, kGradient };

  // What holds for a whole tile. Forms that are constant on it make one gain for each result.
  template <class T>
  struct Notes {
    explicit Notes(const Tile<T>& tile) {
      for (int form : {kWeight, kScale, kMask, kDerivative}) {
        const TileForm<T>& terms = tile.forms[form];
        gains[kValue] = gains[kGradient];
        if (terms.begin != terms.end || (form == kMask && terms.constant == 0)) {
          varying |= 1 << form;
        } else {
          gains[kGradient] *= terms.constant;
        }
      }
    }
    T gains[2] = {1, 1};
    int varying = 0;
  };

  template <class Cursor, class T>
  static FM_INLINE void apply(const Cursor& at, const Notes<T>& notes) {
    using V = Vec<T>;
    const Block<T> residual = at.form(kResidual);
    const Block<T> constant = std::is_same_v<Penalty, Huber> ? at.form(kConstant) : filled<T>(0);
    const auto value = [&](V r, V c)
                           FM_LAMBDA { return Penalty::value(r, c) * notes.gains[kValue]; };
    const auto slope = [&](V r, V c)
                           FM_LAMBDA { return Penalty::slope(r, c) * notes.gains[kGradient]; };
    const auto select = [](V x, V m) FM_LAMBDA { return m == 0 ? V{} : x * m; };
    for (int k = 0; k < at.outputs; ++k) {
      const bool gradient = at.results[k] == kGradient;
      if (!notes.varying) {
        gradient ? at.emit(k, slope, residual, constant) : at.emit(k, value, residual, constant);
        continue;
      }
      Block<T> result;
      // `map` in place, which spills less than assigning its result.
      const auto assign = [&](auto function, const auto&... blocks) FM_LAMBDA {
        each_vector([&](int i) FM_LAMBDA { result.vectors[i] = function(blocks.vectors[i]...); });
      };
      gradient ? assign(slope, residual, constant) : assign(value, residual, constant);
      int factors = notes.varying & ~(1 << kMask | !gradient << kDerivative);
      for (; factors; factors &= factors - 1) {
        assign([](V a, V b) FM_LAMBDA { return a * b; }, result, at.form(__builtin_ctz(factors)));
      }
      if (notes.varying >> kMask & 1) assign(select, result, at.form(kMask));
      at.emit(k, result);
    }
  }
};

struct Moments {
  enum Form { kFirst, kSecond, kMask };
  enum Result { kCount, kP, kQ, kPP, kPQ, kQQ, kSecondItself };

  template <class T>
  struct Notes {
    explicit Notes(const Tile<T>& tile)
        : is_masked(tile.forms[kMask].begin != tile.forms[kMask].end ||
                    tile.forms[kMask].constant != 1) {}
    bool is_masked;
  };

  template <class Cursor, class T>
  static FM_INLINE void apply(const Cursor& at, const Notes<T>& notes) {
    using V = Vec<T>;
    const Block<T> p = at.form(kFirst), q = at.form(kSecond);
    for (int k = 0; k < at.outputs; ++k) {
      const int result = at.results[k];
      Block<T> moment;
      const auto assign = [&](auto function) FM_LAMBDA {
        each_vector([&](int i) FM_LAMBDA {
          moment.vectors[i] = function(opaque(p.vectors[i]), q.vectors[i]);
        });
      };
      switch (result) {
        case kCount:
          assign([](V, V) FM_LAMBDA { return splat<V>(1); });
          break;
        case kP:
          assign([](V a, V) FM_LAMBDA { return a; });
          break;
        case kPP:
          assign([](V a, V) FM_LAMBDA { return a * a; });
          break;
        case kPQ:
          assign([](V a, V b) FM_LAMBDA { return a * b; });
          break;
        case kQQ:
          assign([](V, V b) FM_LAMBDA { return b * b; });
          break;
        default:
          assign([](V, V b) FM_LAMBDA { return b; });
      }
      if (notes.is_masked && result != kSecondItself) {
        const Block<T> mask = at.form(kMask);
        each_vector([&](int i) FM_LAMBDA {
          moment.vectors[i] = mask.vectors[i] == 0 ? V{} : moment.vectors[i] * mask.vectors[i];
        });
      }
      at.emit(k, moment);
    }
  }
};

struct ScaledError : WithoutNotes {
  enum Form { kError, kBefore, kAfter, kAbsoluteTolerance, kRelativeTolerance, kAside };

  template <class Cursor, class T>
  static FM_INLINE void apply(const Cursor& at, const Notes<T>&) {
    using V = Vec<T>;
    const auto squared_ratio = [](V error, V before, V after, V atol, V rtol) FM_LAMBDA {
      const V ratio = error / (atol + rtol * max(abs(before), abs(after)));
      return ratio * ratio;
    };
    for (int k = 0; k < at.outputs; ++k) {
      at.emit(k, at.results[k] != 0
                     ? at.form(kAside)
                     : map<T>(squared_ratio, at.form(kError), at.form(kBefore), at.form(kAfter),
                              at.form(kAbsoluteTolerance), at.form(kRelativeTolerance)));
    }
  }
};

struct Transition : WithoutNotes {
  enum Form { kMean, kPoint, kCurvature, kPeak };
  enum Result { kMeanItself, kDrawn, kLogDensityOfDrawn, kLogDensityOfGiven };

  template <class Cursor, class T>
  static FM_INLINE void apply(const Cursor& at, const Notes<T>&) {
    using V = Vec<T>;
    const Dtype dtype = at.pass.arrays[0].dtype;
    const auto add = [](V a, V b) FM_LAMBDA { return a + b; };
    const Block<T> mean = at.form(kMean);
    Block<T> end;
    for (int k = 0; k < at.outputs; ++k) {
      const int result = at.results[k];
      if (result == kMeanItself) {
        at.emit(k, mean);
        continue;
      }
      end = at.form(kPoint);
      if (result == kDrawn) {
        at.emit(k, add, mean, end);
        continue;
      }
      // Blocks are changed in place, which spills less than assigning to them.
      if (result == kLogDensityOfDrawn) {
        each_vector([&](int i) FM_LAMBDA {
          end.vectors[i] = round_to(dtype, mean.vectors[i] + end.vectors[i]);
        });
      }
      each_vector([&](int i) FM_LAMBDA { end.vectors[i] -= mean.vectors[i]; });
      const auto log_density = [](V deviation, V curvature, V peak)
                                   FM_LAMBDA { return curvature * deviation * deviation + peak; };
      at.emit(k, log_density, end, at.form(kCurvature), at.form(kPeak));
    }
  }
};

struct Carry : WithoutNotes {
  enum Form { kRounded, kExact, kGain, kRest };

  template <class Cursor, class T>
  static FM_INLINE void apply(const Cursor& at, const Notes<T>&) {
    using V = Vec<T>;
    const Dtype dtype = at.pass.arrays[0].dtype;
    const auto step = [dtype](V rounded, V exact, V gain, V rest) FM_LAMBDA {
      return gain * (round_to(dtype, exact) == rounded ? exact : rounded) + rest;
    };
    const Block<T> result =
        map<T>(step, at.form(kRounded), at.form(kExact), at.form(kGain), at.form(kRest));
    for (int k = 0; k < at.outputs; ++k) {
      at.emit(k, at.results[k] == 0 ? result : at.form(kRest + at.results[k]));
    }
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
    case Formula::kTransition:
      return action(Transition{});
    case Formula::kCarry:
      return action(Carry{});
  }
}

}  // namespace
}  // namespace fm
