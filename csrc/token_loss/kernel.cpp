// Each token's loss on its row of logits, and its gradient.
// fmkernels/_kernels/token_loss/reference.py is the specification.
#include "instruction_sets.h"
#include "rows/lanes.h"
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

// Rows go in groups, whose logarithms and exponentials are taken by the vector. On a short row,
// those would otherwise be most of the work.
constexpr int kGroup = 32;
constexpr char kNoFiniteValue[] = "with no finite value";
using Doubles = Vec<double>;

FM_INLINE Doubles log1p(Doubles x) {
  const Doubles sum = opaque(1 + x);
  return sum == 1 ? x : VectorMath::log(sum) * x / (sum - 1);
}

// What the losses of a group need. Logits are less their row's peak, and flags are 0 or 1.
struct Summaries {
  // The data's own weight is left out of the sum, where it would swamp the rest as it nears 1.
  double others[kGroup], data[kGroup], state[kGroup], of_data[kGroup], of_state[kGroup];

  // False if the row has no finite logit.
  template <class T, class Stored>
  FM_INLINE bool note(int k, const Row<T, Stored>& row, const Target& target, T peak) {
    data[k] = row[target.data] - peak;
    state[k] = row[target.of_state ? target.state : target.data] - peak;
    of_data[k] = target.of_data, of_state[k] = target.of_state;
    bool has_finite = std::isfinite(peak);
    for (int64_t i = 0; i < row.size && !has_finite; ++i) has_finite = std::isfinite(row[i]);
    return has_finite;
  }

  template <class T>
  FM_INLINE void write(int count, T* losses, T* log_totals) {
    for (int k = 0; k < count; k += kLanes<double>) {
      const auto get = [k](const double* values) FM_LAMBDA { return load<Doubles>(values + k); };
      const Doubles log_total = log1p(get(others) + VectorMath::expm1(get(data)));
      const Doubles log_state = get(state) - log_total;
      const Doubles change =
          get(of_data) != 0 ? VectorMath::exp(log_state) : VectorMath::expm1(log_state);
      const Doubles loss = (get(of_data) != 0 ? log_total - get(data) : Doubles{}) -
                           (get(of_state) != 0 ? change : Doubles{});
      store(others + k, log_total);
      store(data + k, loss < 0 ? Doubles{} : loss);
    }
    std::copy_n(others, count, log_totals);
    std::copy_n(data, count, losses);
  }
};

template <class T>
std::string summarise_long_rows(const RowProblem& problem, const Targets& targets, RowCursor& at,
                                int count, Summaries& group) {
  using V = Vec<T>;
  Target target;
  for (int k = 0; k < count; ++k, at.next()) {
    if (!targets.read(at, target)) return targets.fault(target);
    const auto weight = [&](T peak, int64_t i, V x) FM_LAMBDA {
      const V own = weight_of((x - peak) * T(kLog2E));
      if (__builtin_expect(uint64_t(target.data - i) >= kLanes<T>, true)) return own;
      return iota<V>() == T(target.data - i) ? V{} : own;
    };
    const auto summarise = [&](const auto& row) FM_LAMBDA {
      const T peak = at.at<T>(kPeak) = row.largest();
      group.others[k] = row.sum(
          -kInfinite<T>, [&](int64_t i, V x) FM_LAMBDA { return weight(peak, i, x); },
          at.address_ahead(kLogits));
      return group.note(k, row, target, peak);
    };
    if (target.counts() && !with_row<T, 0>(problem, at, kLogits, -kInfinite<T>, summarise)) {
      return row_fault(at.row(), kNoFiniteValue);
    }
  }
  return {};
}

template <class T>
std::string summarise_short_rows(const RowProblem& problem, const Targets& targets, RowCursor& at,
                                 int count, Summaries& group) {
  using V = Vec<T>;
  const int64_t first_row = at.row();
  T* const all_peaks = &at.at<T>(kPeak);
  RowsInLanes<T> lanes(problem.width);
  for (int k = 0; k < count;) {
    Target own[kLanes<T>];
    int places[kLanes<T>], taken = 0;
    T tokens[kLanes<T>] = {};
    for (; k < count && taken < kLanes<T>; ++k, at.next()) {
      if (!targets.read(at, own[taken])) return targets.fault(own[taken]);
      if (!own[taken].counts()) continue;
      copy_row<T, 0>(problem, at, kLogits, 0, lanes.row(taken));
      tokens[taken] = own[taken].data;
      places[taken++] = k;
    }
    const V peaks = lanes.turn(taken), data = load<V>(tokens);
    V others{};
    for (int i = 0; i < lanes.width; ++i) {
      others += data == T(i) ? V{} : weight_of((lanes.columns[i] - peaks) * T(kLog2E));
    }
    for (int lane = 0; lane < taken; ++lane) {
      const int place = places[lane];
      const T peak = all_peaks[place] = peaks[lane];
      group.others[place] = others[lane];
      if (!group.note(place, Row<T, T>{lanes.row(lane), lanes.width}, own[lane], peak)) {
        return row_fault(first_row + place, kNoFiniteValue);
      }
    }
  }
  return {};
}

template <class T>
std::string score_group(const RowProblem& problem, const Targets& targets, RowCursor& at,
                        int count) {
  T *const losses = &at.at<T>(kLoss), *const log_totals = &at.at<T>(kLogTotal);
  std::fill_n(&at.at<T>(kPeak), count, 0);
  Summaries group{};
  const auto summarise =
      problem.width <= kLongestShortRow ? summarise_short_rows<T> : summarise_long_rows<T>;
  const std::string fault = summarise(problem, targets, at, count, group);
  group.write(count, losses, log_totals);
  return fault;
}

// `shortfall` is p(data) - 1, and `of_state` is p(state) where that counts.
template <class T, class Stored, class To>
FM_INLINE void differentiate(const Row<T, Stored>& row, const Target& target, const RowCursor& at,
                             T shortfall, T of_state, To* to, int64_t size) {
  const T upstream = at.real(kLoss), peak = at.at<T>(kPeak);
  const T gain = upstream * (target.of_data + of_state), shift = at.at<T>(kLogTotal) * T(kLog2E);
  const auto slope = [&](Vec<T> x)
                         FM_LAMBDA { return gain * weight_of((x - peak) * T(kLog2E) - shift); };
  if (size == row.size) {
    row.transform(to, slope, at.address_ahead(kLogits));
  } else {
    write_lanes(to, slope(row.vector(0)), size);
  }
  // These two are differences, which are taken here in forms that do not cancel.
  if (!target.of_data) return write(to + target.data, gain * shortfall);
  write(to + target.data, upstream * (shortfall + of_state * (shortfall + 1)));
  if (target.of_state) write(to + target.state, upstream * of_state * of_state);
}

template <class T, class To>
std::string differentiate_group(const RowProblem& problem, const Targets& targets, RowCursor& at,
                                int count) {
  const int64_t size = problem.width, step = problem.arrays[kLogits].step;
  Target own[kGroup];
  double data[kGroup] = {}, state[kGroup] = {};
  RowCursor ahead = at;
  for (int k = 0; k < count; ++k, ahead.next()) {
    if (!targets.read(ahead, own[k])) return targets.fault(own[k]);
    const auto log_probability = [&](int64_t token) FM_LAMBDA {
      const T logit = read(&ahead.at<To>(kLogits) + token * step);
      return logit - ahead.at<T>(kPeak) - ahead.at<T>(kLogTotal);
    };
    __builtin_prefetch(reinterpret_cast<const void*>(ahead.address_ahead(kLogits, kGroup)));
    if (own[k].counts()) data[k] = log_probability(own[k].data);
    if (own[k].of_state) state[k] = log_probability(own[k].state);
  }
  for (int k = 0; k < count; k += kLanes<double>) {
    store(data + k, VectorMath::expm1(load<Doubles>(data + k)));
    store(state + k, VectorMath::exp(load<Doubles>(state + k)));
  }
  for (int k = 0; k < count; ++k, at.next()) {
    To* to = &at.at<To>(kGradient);
    if (!own[k].counts()) {
      std::memset(to, 0, size * sizeof *to);
      continue;
    }
    with_row<T, 0>(problem, at, kLogits, -kInfinite<T>, [&](const auto& row) FM_LAMBDA {
      using Stored = std::decay_t<decltype(*row.data)>;
      // The gradient has the logits' dtype, so no other pair occurs.
      if constexpr (std::is_same_v<Stored, To> || std::is_same_v<Stored, T>) {
        differentiate(row, own[k], at, T(data[k]), T(state[k] * own[k].of_state), to, size);
      }
    });
  }
  return {};
}

template <class Run>
std::string for_groups(const RowProblem& problem, const RowArguments& arguments, Run run) {
  constexpr int64_t kRowCost = 32;  // besides its elements, in elements
  const Targets targets(problem, arguments);
  return for_runs_of_rows(problem, arguments, problem.width + kRowCost,
                          [&](RowCursor& at, int64_t count) {
                            std::string fault;
                            for (; count > 0 && fault.empty(); count -= kGroup) {
                              fault = run(problem, targets, at, std::min<int64_t>(count, kGroup));
                            }
                            return fault;
                          });
}

}  // namespace

std::string FM_ISA::run_token_loss(const RowProblem& problem, const RowArguments& arguments) {
  const auto run =
      problem.arrays[kLogits].dtype == Dtype::kFloat64 ? score_group<double> : score_group<float>;
  return for_groups(problem, arguments, run);
}

std::string FM_ISA::run_token_gradient(const RowProblem& problem, const RowArguments& arguments) {
  const Dtype dtype = problem.arrays[kGradient].dtype;
  const auto run = dtype == Dtype::kFloat64    ? differentiate_group<double, double>
                   : dtype == Dtype::kBfloat16 ? differentiate_group<float, Bfloat16>
                   : dtype == Dtype::kFloat16  ? differentiate_group<float, Float16>
                                               : differentiate_group<float, float>;
  if (arguments.data[kGradient] != arguments.data[kLogits]) {
    advise_fresh_pages(arguments.data[kGradient],
                       problem.rows * problem.width * element_size(dtype));
  }
  return for_groups(problem, arguments, run);
}

}  // namespace fm
