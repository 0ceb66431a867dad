// Solves an assignment problem in rounds. Each rounds the costs, less the prices found so far, to
// integers and runs auctions of falling epsilon on them. The duality gap then says whether that is
// enough, and which costs still matter, so the next round can spend its 28 bits on those.
#include <cmath>

#include "assignment/auction.h"
#include "instruction_sets.h"

namespace fm {
namespace {

constexpr int32_t kFirstEpsilon = kDearest / 32;
// Epsilon falls faster after an auction that took few bids, which shows that prices have settled.
constexpr int kEpsilonRatio = 5, kSettledRatio = 16, kSettledBidsPerRow = 3;
constexpr int kSmallestThreaded = 384;

template <class Cost>
class Solver {
 public:
  explicit Solver(const AssignmentProblem& problem)
      : problem_(problem),
        size_(problem.size),
        threads_(size_ < kSmallestThreaded ? 1 : problem.threads),
        rounded_(size_),
        auction_(rounded_, size_, problem.cancelled),
        prices_(size_),
        row_least_(size_) {}

  // The total cost, or NaN if a cost is not finite or the solve was cancelled.
  double solve() {
    double range = survey();
    if (std::isnan(range)) return range;
    const std::vector<double> first_prices = prices_;
    std::vector<double> first_row_least;
    double widest = range;
    int32_t epsilon = kFirstEpsilon;
    std::iota(problem_.columns, problem_.columns + size_, 0);

    while (range > kNarrowestRange) {
      const double step = range / kDearest;
      round_costs(1 / step);
      if (first_row_least.empty()) first_row_least = row_least_;
      const double gap = run_auctions(step, epsilon);
      if (std::isnan(gap)) return gap;
      const double first_gap = excess(first_prices, first_row_least);
      if (std::min(gap, first_gap) <= allowed_gap()) break;

      // No entry that exceeds a gap by itself is in the optimum.
      if (first_gap < widest * 0x1p-10) {
        // Such entries set the range, and prices of their size would swamp the other costs.
        prices_ = first_prices;
        widest = range = 2 * first_gap;
        epsilon = kFirstEpsilon;
      } else {
        if (gap <= rounding_error()) break;
        for (int j = 0; j < size_; ++j) prices_[j] += auction_.prices()[j] * step;
        range = 2 * (gap + size_ * step);
        epsilon = std::min(kDearest / (kEpsilonRatio * size_), kFirstEpsilon);
      }
    }
    return total() / unit_;
  }

 private:
  static constexpr double kNarrowestRange = 0x1p-960;

  const Cost* row(int i) const {
    return static_cast<const Cost*>(problem_.cost) + size_t(i) * size_;
  }
  double chosen(int i) const { return unit_ * row(i)[problem_.columns[i]]; }

  // Prices each column at minus its least cost. Returns the widest range in a column, or NaN.
  double survey() {
    std::vector<Cost> lows(row(0), row(1)), highs = lows;
    Cost *low = lows.data(), *high = highs.data(), poison = 0;
    for (int i = 0; i < size_; ++i) {
      const Cost* cost = row(i);
      int unordered = 0;
#pragma omp simd reduction(| : unordered)
      for (int j = 0; j < size_; ++j) {
        low[j] = min(low[j], cost[j]);
        high[j] = max(high[j], cost[j]);
        unordered |= cost[j] != cost[j];
      }
      if (unordered) poison = NAN;
    }
    const double largest =
        std::max(-*std::min_element(low, low + size_), *std::max_element(high, high + size_));
    if (!std::isfinite(largest + poison)) return NAN;
    // A power of two that keeps sums from overflowing and steps from underflowing.
    int exponent;
    std::frexp(largest, &exponent);
    unit_ = std::ldexp(1.0, std::min(900 - exponent, 500));
    double range = 0;
    for (int j = 0; j < size_; ++j) {
      prices_[j] = -unit_ * low[j];
      range = std::max(range, unit_ * high[j] + prices_[j]);
    }
    return range;
  }

  void round_costs(double scale) {
    auction_.restart();
    const double *price = prices_.data(), unit = unit_;
    const int size = size_;
#pragma omp parallel for num_threads(threads_) if (threads_ > 1)
    for (int i = 0; i < size; ++i) {
      const Cost* cost = row(i);
      const double least = row_least_[i] = least_priced(cost);
      int32_t* rounded = rounded_.row_to_fill(i);
#pragma omp simd
      for (int j = 0; j < size; ++j) {
        rounded[j] = min((unit * cost[j] + price[j] - least) * scale, double(kDearest));
      }
    }
  }

  double least_priced(const Cost* cost) const {
    constexpr int kStep = kLanes<double>, kChains = 4;
    Vec<double> least[kChains];
    std::fill_n(least, kChains, splat<Vec<double>>(INFINITY));
    int j = 0;
    while (j + kChains * kStep <= size_) {
      for (auto& chain : least) {
        chain = min(chain, unit_ * load_as_doubles(cost + j) + load<Vec<double>>(&prices_[j]));
        j += kStep;
      }
    }
    double result = spread_min(min(min(least[0], least[1]), min(least[2], least[3])))[0];
    for (; j < size_; ++j) result = min(result, unit_ * cost[j] + prices_[j]);
    return result;
  }

  // Returns the duality gap, or NaN if cancelled.
  double run_auctions(double step, int32_t epsilon) {
    for (bool first = true;; first = false) {
      const int64_t bids = auction_.run(epsilon);
      if (!bids) return NAN;
      for (int i = 0; i < size_; ++i) problem_.columns[i] = auction_.column(i);
      const double allowed = allowed_gap();
      if (epsilon == 1 || size_ * step * epsilon <= allowed) {
        double rounded_total = 0;
        for (int i = 0; i < size_; ++i) rounded_total += rounded_.at(i, auction_.column(i));
        const double gap =
            excess(prices_, row_least_) + (double(size_) * epsilon - rounded_total) * step;
        if (epsilon == 1 || gap <= allowed) return gap;
      }
      const int ratio = !first && bids < kSettledBidsPerRow * size_ ? kSettledRatio : kEpsilonRatio;
      const double enough = 0.9 * allowed / (size_ * step) - 1;
      epsilon = std::max(
          enough * 2 * ratio >= epsilon ? std::min(enough, epsilon / 2.0) : epsilon / ratio, 1.0);
    }
  }

  double total() const {
    double sum = 0;
    for (int i = 0; i < size_; ++i) sum += chosen(i);
    return sum;
  }

  double allowed_gap() const {
    return problem_.tolerance * std::abs(total() + unit_ * problem_.offset);
  }

  // How far the chosen entries, with their prices, lie above the least of their rows.
  double excess(const std::vector<double>& prices, const std::vector<double>& row_least) const {
    double sum = 0;
    for (int i = 0; i < size_; ++i) sum += chosen(i) + prices[problem_.columns[i]] - row_least[i];
    return sum;
  }

  double rounding_error() const {
    double sum = 0;
    for (int i = 0; i < size_; ++i) sum += std::abs(chosen(i)) + std::abs(prices_[i]);
    return sum * 0x1p-50;
  }

  const AssignmentProblem& problem_;
  const int size_, threads_;
  StoredCosts rounded_;
  Auction<StoredCosts> auction_;
  double unit_;  // multiplies every cost
  std::vector<double> prices_, row_least_;
};

// Doubles resolve most problems in one series of auctions. Where they do not, the total is NaN.
template <int Dims = 2>
double solve_on_points(const AssignmentProblem& problem) {
  if constexpr (Dims < kMostPointDims) {
    if (problem.dims > Dims) return solve_on_points < Dims<4 ? Dims + 1 : 2 * Dims>(problem);
  }
  const PointCosts<Dims> costs(problem);
  const int size = problem.size;
  const double range = costs.range(), finest = range * 0x1p-46;
  std::iota(problem.columns, problem.columns + size, 0);
  if (!(range > 0x1p-900 && range < 0x1p900)) return NAN;
  Auction auction(costs, size, problem.cancelled);
  for (double epsilon = range / 128; epsilon >= finest;) {
    const int64_t bids = auction.run(epsilon);
    if (!bids) break;
    double total = 0;
    for (int i = 0; i < size; ++i) total += costs.at(i, problem.columns[i] = auction.column(i));
    const double enough = problem.tolerance * std::abs(total + problem.offset) / size - finest;
    if (epsilon <= enough) return total;
    const int ratio = bids < kSettledBidsPerRow * size ? kSettledRatio : kEpsilonRatio;
    epsilon = enough * 2 * ratio >= epsilon ? 0.9 * enough : epsilon / ratio;
  }
  return NAN;
}

}  // namespace

double FM_ISA::solve_assignment(const AssignmentProblem& problem) {
  if (problem.column_points) return solve_on_points(problem);
  return problem.wide ? Solver<double>(problem).solve() : Solver<float>(problem).solve();
}

}  // namespace fm
