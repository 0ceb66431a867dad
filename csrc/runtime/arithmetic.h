// The operations that coefficients are made of. fmkernels/_runtime/arithmetic.py defines them.
#pragma once

#include <stdexcept>
#include <string>

namespace fm {

enum class Operation {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kAtLeast,
  kAtMost,
  kLess,
  kLessEqual,
  kEqual,
  kSelect,
  kSign,
  kAbsolute,
  kSingle,
  kSqrt,
  kExp,
  kExpm1,
  kLog,
  kPower,
  kSinPi,
};

inline Operation operation_named(const std::string& name) {
  int code = 0;
  for (const char* known : {"add", "subtract", "multiply", "divide", "at_least", "at_most", "less",
                            "less_equal", "equal", "select", "sign", "absolute", "single", "sqrt",
                            "exp", "expm1", "log", "power", "sin_pi"}) {
    if (name == known) return static_cast<Operation>(code);
    ++code;
  }
  throw std::invalid_argument("there is no operation named '" + name + "'");
}

// Applies an operation to earlier values, named by their places. Spare arguments repeat the first.
struct Instruction {
  Operation operation;
  int a, b, c;
};

// V is double or a vector of them, and `Math` has the functions for it.
template <class Math, class V>
inline __attribute__((always_inline)) V evaluate(Operation operation, V a, V b, V c) {
  const V zero{}, one = zero + 1;
  // clang-format off
  switch (operation) {
    case Operation::kAdd: return a + b;
    case Operation::kSubtract: return a - b;
    case Operation::kMultiply: return a * b;
    case Operation::kDivide: return a / b;
    case Operation::kAtLeast: return a < b ? b : a;
    case Operation::kAtMost: return a > b ? b : a;
    case Operation::kLess: return a < b ? one : zero;
    case Operation::kLessEqual: return a <= b ? one : zero;
    case Operation::kEqual: return a == b ? one : zero;
    case Operation::kSelect: return a != 0 ? b : c;
    case Operation::kSign: return a > 0 ? one : a < 0 ? -one : zero;
    case Operation::kAbsolute: return Math::absolute(a);
    case Operation::kSingle: return Math::single(a);
    case Operation::kSqrt: return Math::sqrt(a);
    case Operation::kExp: return Math::exp(a);
    case Operation::kExpm1: return Math::expm1(a);
    case Operation::kLog: return Math::log(a);
    case Operation::kPower: return Math::power(a, b);
    case Operation::kSinPi: return Math::sin_pi(a);
  }
  // clang-format on
  __builtin_unreachable();
}

}  // namespace fm
