// Each token's loss on its row of logits, and its gradient.
// fmkernels/_kernels/token_loss/reference.py is the specification.
#include "instruction_sets.h"
#include "rows/logits.h"
#include "runtime/fresh_pages.h"

namespace fm {
namespace {

// The loss writes the three arrays after the mask. The gradient reads them, the first as the
// upstream gradient.
enum Array { kLogits, kData, kState, kMask, kLoss, kPeak, kLogTotal, kGradient };
enum Objective { kKl, kMasked, kCrossEntropy };

// A row's loss is -of_data * log p(data) - of_state * (p(state) - [state is data]).
struct Target {
  int64_t data, state;
  bool of_data, of_state;

  bool counts() const { return of_data || of_state; }
};

class Targets {
 public:
  Targets(const RowProblem& problem, const RowArguments& arguments)
      : vocabulary_(problem.width),
        objective_(Objective(problem.options[0])),
        spare_(arguments.numbers[0]) {}

  // False if a token is out of range.
  FM_INLINE bool read(const RowCursor& at, Target& target) const {
    target = {};
    if (!at.selects(kMask)) return true;
    const int64_t data = at.at<int64_t>(kData), state = at.at<int64_t>(kState);
    target = {data, state, objective_ == kCrossEntropy || state != data,
              objective_ == kKl && has(state)};
    return has(data) && (has(state) || (state >= 0 && state == spare_));
  }

  std::string fault(const Target& target) const {
    return has(target.data) ? token_fault("x_t", target.state, vocabulary_)
                            : token_fault("x1", target.data, vocabulary_);
  }

 private:
  bool has(int64_t token) const { return token >= 0 && token < vocabulary_; }

  const int64_t vocabulary_;
  const Objective objective_;
  const double spare_;
};

// For a float, the plain functions in double are as exact as these two, and twice as fast.
FM_INLINE double precise_expm1(double x) { return std::expm1(x); }
FM_INLINE double precise_expm1(float x) {
  return x > -1e-5f ? x + 0.5 * x * x : std::exp(double{x}) - 1;
}
FM_INLINE double precise_log1p(double x) { return std::log1p(x); }
FM_INLINE double precise_log1p(float x) { return x < 1e-5f ? x - 0.5 * x * x : std::log(1.0 + x); }

// False if the row has no finite logit.
template <class T, class Stored>
FM_INLINE bool score(const Row<T, Stored>& row, const Target& target, const RowCursor& at) {
  using V = Vec<T>;
  const T peak = row.largest();
  // The data's own weight is left out of the sum, where it would swamp the rest as it nears 1.
  const T others = row.sum(
      -kInfinite<T>,
      [&](int64_t i, V x) FM_LAMBDA {
        const V weight = weight_of((x - peak) * T(kLog2E));
        if (__builtin_expect(uint64_t(target.data - i) >= kLanes<T>, true)) return weight;
        return iota<V>() == T(target.data - i) ? V{} : weight;
      },
      at.address_ahead(kLogits));
  const T own = row[target.data] - peak;
  const T log_total = own == 0 ? precise_log1p(others) : std::log(others + std::exp(own));
  T loss = target.of_data ? log_total - own : 0;
  if (target.of_state) {
    const T log_state = row[target.state] - peak - log_total;
    loss -= target.of_data ? std::exp(log_state) : precise_expm1(log_state);
  }
  at.at<T>(kLoss) = loss < 0 ? 0 : loss;
  at.at<T>(kPeak) = peak;
  at.at<T>(kLogTotal) = log_total;
  bool has_finite = std::isfinite(log_total) && std::isfinite(peak);
  for (int64_t i = 0; i < row.size && !has_finite; ++i) has_finite = std::isfinite(row[i]);
  return has_finite;
}

template <class T>
std::string score_rows(const RowProblem& problem, const Targets& targets, RowCursor& at,
                       int64_t count) {
  for (Target target; count--; at.next()) {
    if (!targets.read(at, target)) return targets.fault(target);
    at.at<T>(kLoss) = at.at<T>(kPeak) = at.at<T>(kLogTotal) = 0;
    const auto action = [&](const auto& row) FM_LAMBDA { return score(row, target, at); };
    if (target.counts() && !with_row<T, 0>(problem, at, kLogits, -kInfinite<T>, action)) {
      return row_fault(at.row(), "with no finite value");
    }
  }
  return {};
}

template <class T, class Stored, class To>
FM_INLINE void differentiate(const Row<T, Stored>& row, const Target& target, const RowCursor& at,
                             To* to, int64_t size) {
  const T upstream = at.real(kLoss), peak = at.at<T>(kPeak), log_total = at.at<T>(kLogTotal);
  const T log_data = row[target.data] - peak - log_total;
  const T of_state = target.of_state ? std::exp(row[target.state] - peak - log_total) : 0;
  const T gain = upstream * (target.of_data + of_state), shift = log_total * T(kLog2E);
  const auto slope = [&](Vec<T> x)
                         FM_LAMBDA { return gain * weight_of((x - peak) * T(kLog2E) - shift); };
  if (size == row.size) {
    row.transform(to, slope, at.address_ahead(kLogits));
  } else {
    const Vec<T> slopes = slope(row.vector(0));
    for (int i = 0; i < size; ++i) write(to + i, slopes[i]);
  }
  // These two are differences, which are taken here in forms that do not cancel.
  const T shortfall = precise_expm1(log_data);
  if (!target.of_data) return write(to + target.data, gain * shortfall);
  write(to + target.data, upstream * (shortfall + of_state * (shortfall + 1)));
  if (target.of_state) write(to + target.state, upstream * of_state * of_state);
}

template <class T, class To>
std::string differentiate_rows(const RowProblem& problem, const Targets& targets, RowCursor& at,
                               int64_t count) {
  const int64_t size = problem.width;
  for (Target target; count--; at.next()) {
    if (!targets.read(at, target)) return targets.fault(target);
    To* to = &at.at<To>(kGradient);
    if (!target.counts()) {
      std::memset(to, 0, size * sizeof *to);
      continue;
    }
    with_row<T, 0>(problem, at, kLogits, -kInfinite<T>, [&](const auto& row) FM_LAMBDA {
      using Stored = std::decay_t<decltype(*row.data)>;
      // The gradient has the logits' dtype, so no other pair occurs.
      if constexpr (std::is_same_v<Stored, To> || std::is_same_v<Stored, T>) {
        differentiate(row, target, at, to, size);
      }
    });
  }
  return {};
}

// What a row costs besides its elements, in elements.
constexpr int64_t kRowCost = 64;

}  // namespace

std::string FM_ISA::run_token_loss(const RowProblem& problem, const RowArguments& arguments) {
  const Targets targets(problem, arguments);
  const auto run =
      problem.arrays[kLogits].dtype == Dtype::kFloat64 ? score_rows<double> : score_rows<float>;
  return for_runs_of_rows(problem, arguments, problem.width + kRowCost,
                          [&](RowCursor& at, int64_t n) { return run(problem, targets, at, n); });
}

std::string FM_ISA::run_token_gradient(const RowProblem& problem, const RowArguments& arguments) {
  const Targets targets(problem, arguments);
  const Dtype dtype = problem.arrays[kGradient].dtype;
  const auto run = dtype == Dtype::kFloat64    ? differentiate_rows<double, double>
                   : dtype == Dtype::kBfloat16 ? differentiate_rows<float, Bfloat16>
                   : dtype == Dtype::kFloat16  ? differentiate_rows<float, Float16>
                                               : differentiate_rows<float, float>;
  if (arguments.data[kGradient] != arguments.data[kLogits]) {
    advise_fresh_pages(arguments.data[kGradient],
                       problem.rows * problem.width * element_size(dtype));
  }
  return for_runs_of_rows(problem, arguments, problem.width + kRowCost,
                          [&](RowCursor& at, int64_t n) { return run(problem, targets, at, n); });
}

}  // namespace fm
