// A token for each row of logits, by the inverse of its distribution function.
// fmkernels/_kernels/categorical/reference.py is the specification.
#include "categorical/short_rows.h"
#include "instruction_sets.h"

namespace fm {
namespace {

enum Array { kLogits, kUniform, kState, kUnconditional, kScale, kToken, kScore };
enum Reading { kTempered, kGreedy, kWeights };
enum Score { kNoScore, kConfidence, kMargin, kEntropy };
enum Buffer { kFirstRow, kSecondRow, kMixed, kRowWeights, kBlockSums };

// Elements whose weights are added in T. Such sums are then added in double.
constexpr int kBlock = 256;

template <class T>
class Drawer {
 public:
  using V = Vec<T>;

  Drawer(const RowProblem& problem, const RowArguments& arguments)
      : problem_(problem),
        reading_(Reading(problem.options[0])),
        score_(Score(problem.options[1])),
        rate_(std::min<double>(kLog2E / arguments.numbers[0], std::numeric_limits<T>::max())),
        top_k_(arguments.numbers[1]),
        top_p_(arguments.numbers[2]),
        barred_(arguments.numbers[3]),
        size_(std::max<int64_t>(problem.width, kLanes<T>)),
        weights_(thread_buffer<T, kRowWeights>(size_)),
        block_sums_(thread_buffer<double, kBlockSums>(size_ / kBlock)) {}

  // Returns the first row that cannot be drawn from, or -1.
  int64_t run(RowCursor& at, int64_t count) {
    const bool in_lanes = problem_.width <= kLongestShortRow && reading_ != kGreedy && !filters() &&
                          score_ <= kConfidence;
    ShortRows<T> waiting(in_lanes ? problem_.width : 0);
    const auto draw_waiting = [&] {
      return waiting.draw([&](V x, V peaks) FM_LAMBDA {
        return reading_ == kWeights ? checked_weight(x) : weight_of((x - peaks) * rate_);
      });
    };
    for (; count--; at.next()) {
      const double uniform = at.real(kUniform);
      int64_t& token = at.at<int64_t>(kToken) = at.has(kState) ? at.at<int64_t>(kState) : -1;
      T& score = at.at<T>(kScore) = uniform >= 0 ? 0 : -kInfinite<T>;
      if (!(uniform >= 0)) continue;
      if (!in_lanes) {
        if (!draw(at)) return at.row();
        continue;
      }
      prepared(at,
               waiting.add({at.row(), &token, score_ == kConfidence ? &score : nullptr}, uniform));
      if (const int64_t row = waiting.is_full() ? draw_waiting() : -1; row >= 0) return row;
    }
    return draw_waiting();
  }

 private:
  static FM_INLINE V checked_weight(V x) { return x < 0 ? splat<V>(NAN) : x; }
  T padding() const { return reading_ == kWeights ? 0 : -kInfinite<T>; }
  bool filters() const { return top_k_ > 0 || top_p_ < 1; }
  Row<T, T> weights() const { return {weights_, size_}; }
  bool bars() const { return barred_ >= 0 && barred_ < problem_.width; }

  bool draw(const RowCursor& at) {
    const uintptr_t ahead = at.address_ahead(kLogits);
    if (at.has(kUnconditional) || bars()) {
      weigh(prepared(at, thread_buffer<T, kMixed>(size_)), 0);
    } else {
      with_row<T, kFirstRow>(problem_, at, kLogits, padding(),
                             [&](const auto& row) FM_LAMBDA { weigh(row, ahead); });
    }
    const double total = sum_blocks();
    if (!(total > 0 && total < kInfinite<T>)) return false;
    if (score_ == kMargin) at.at<T>(kScore) = (1 - second_weight()) / total;
    if (score_ == kEntropy) at.at<T>(kScore) = moment_ * kLn2 / total - std::log(total);

    int64_t token = likeliest_;
    if (reading_ != kGreedy) {
      token = invert(at.real(kUniform) * (filters() ? filter(total) : total));
    }
    at.at<int64_t>(kToken) = token;
    if (score_ == kConfidence) at.at<T>(kScore) = weights_[token] / total;
    return true;
  }

  // The guided logits, without the barred token.
  Row<T, T> prepared(const RowCursor& at, T* mixed) const {
    const T padding = this->padding();
    copy_row<T, kFirstRow>(problem_, at, kLogits, padding, mixed);
    if (at.has(kUnconditional)) {
      T* second = thread_buffer<T, kSecondRow>(size_);
      copy_row<T, kFirstRow>(problem_, at, kUnconditional, padding, second);
      const T excess = at.real(kScale) - 1;
      for (int64_t i = 0; i < size_; i += kLanes<T>) {
        const V x = load<V>(mixed + i), other = load<V>(second + i);
        store(mixed + i, (x == padding) | (other == padding) ? x : x + excess * (x - other));
      }
    }
    if (bars()) mixed[int64_t(barred_)] = padding;
    return {mixed, size_};
  }

  // Weights of at most 1. Any that is not a number marks the row as one that cannot be drawn from.
  template <class Stored>
  FM_INLINE void weigh(const Row<T, Stored>& row, uintptr_t ahead) {
    if (reading_ == kWeights) {
      row.transform(weights_, [](V x) FM_LAMBDA { return checked_weight(x); });
      return;
    }
    const T peak = row.largest(), rate = rate_;
    row.transform(weights_, [=](V x) FM_LAMBDA { return weight_of((x - peak) * rate); }, ahead);
    if (score_ == kEntropy) {
      moment_ = row.sum(-kInfinite<T>, [&](int64_t i, V x) FM_LAMBDA {
        const V weight = load<V>(weights_ + i);
        return (weight > 0) & (x > -kInfinite<T>) ? weight * ((x - peak) * rate) : V{};
      });
    }
    if (reading_ == kGreedy) likeliest_ = first_place_of(row, peak);
  }

  template <class Stored>
  FM_INLINE static int64_t first_place_of(const Row<T, Stored>& row, T peak) {
    int64_t i = 0;
    while (i + kBlock < row.size && Row<T, Stored>{row.data + i, kBlock}.largest() != peak) {
      i += kBlock;
    }
    while (i + 1 < row.size && row[i] != peak) ++i;
    return i;
  }

  double sum_blocks() {
    store(weights_ + size_, V{});
    const int64_t whole = (size_ + kLanes<T> - 1) / kLanes<T> * kLanes<T>;
    double total = 0;
    for (int64_t i = 0; i < whole; i += kBlock) {
      const Row<T, T> block{weights_ + i, std::min<int64_t>(kBlock, whole - i)};
      total += block_sums_[i / kBlock] = block.sum(0, [](int64_t, V x) FM_LAMBDA { return x; });
    }
    return total;
  }

  // The token at which the running sum of the weights passes `mass`. Rounding errs towards the last
  // token that has weight, and within a block only by a share of each weight.
  int64_t invert(double mass) const {
    const int64_t block = last_reached(block_sums_, (size_ + kBlock - 1) / kBlock, mass);
    const T* first = weights_ + block * kBlock;
    const int count = std::min<int64_t>(kBlock, size_ - block * kBlock);
    // The same search over the block's vectors, and then over one's lanes, with no branch to miss.
    constexpr int kStep = kLanes<double>;
    double sums[kBlock / kStep], exact = 0;
    const int vectors = (count + kStep - 1) / kStep;
    for (int k = 0; k < vectors; ++k) {
      exact += sums[k] = spread_sum(load_as_doubles(first + k * kStep))[0];
    }
    mass *= exact / block_sums_[block];
    const int vector = last_reached(sums, vectors, mass);
    return block * kBlock + vector * kStep + last_reached(first + vector * kStep, kStep, mass);
  }

  // The last of the parts with weight that `mass` reaches. It becomes what is left for that part.
  template <class Part>
  FM_INLINE static int64_t last_reached(const Part* parts, int64_t count, double& mass) {
    int64_t last = 0;
    double left = mass;
    for (int64_t k = 0; k < count; left -= parts[k++]) {
      const int64_t reached = -int64_t((left >= 0) & (parts[k] > 0));
      const int64_t bits = load<int64_t>(&mass), own = load<int64_t>(&left);
      last ^= (last ^ k) & reached;
      store(&mass, bits ^ ((bits ^ own) & reached));
    }
    return last;
  }

  // Clears the weights outside the top k and then the top p, and returns the sum of the others.
  double filter(double total) {
    if (top_k_ > 0 && top_k_ < size_) total = keep_from(threshold<false>(top_k_));
    return top_p_ < 1 ? keep_from(threshold<true>(top_p_ * total)) : total;
  }

  double keep_from(T least) {
    weights().transform(weights_, [=](V x) FM_LAMBDA { return x >= least ? x : V{}; });
    return sum_blocks();
  }

  // A bound from which on the weights just reach `goal`, in their sum or in their number. It halves
  // a range of bit patterns, which are ordered as the weights are, until one weight is left in it.
  template <bool ByMass>
  T threshold(double goal) const {
    using Bits = std::conditional_t<std::is_same_v<T, float>, uint32_t, uint64_t>;
    const T one = 1;
    Bits low = 0, high = load<Bits>(&one) + 1;
    for (int64_t from_low = size_, from_high = 0; high - low > 1 && from_low - from_high > 1;) {
      const Bits middle = low + (high - low) / 2;
      const T bound = load<T>(&middle);
      V counts[4] = {}, sums[4] = {};
      weights().each(0, [&](int64_t, V x, int k) FM_LAMBDA {
        counts[k] = x >= bound ? counts[k] + 1 : counts[k];
        if (ByMass) sums[k] = x >= bound ? sums[k] + x : sums[k];
      });
      const int64_t count = spread_sum(counts[0] + counts[1] + counts[2] + counts[3])[0];
      const bool reaches =
          (ByMass ? spread_sum(sums[0] + sums[1] + sums[2] + sums[3])[0] : count) >= goal;
      (reaches ? low : high) = middle;
      (reaches ? from_low : from_high) = count;
      if (!ByMass && count == goal) break;
    }
    return load<T>(&low);
  }

  T second_weight() const {
    if (weights().sum(0, [](int64_t, V x) FM_LAMBDA { return x == 1 ? x : V{}; }) > 1) return 1;
    V seconds[4] = {};
    weights().each(0, [&](int64_t, V x, int k)
                          FM_LAMBDA { seconds[k] = x < 1 ? max(x, seconds[k]) : seconds[k]; });
    return spread_max(max(max(seconds[0], seconds[1]), max(seconds[2], seconds[3])))[0];
  }

  const RowProblem& problem_;
  const Reading reading_;
  const Score score_;
  const T rate_;  // of the weights' logarithm to base 2
  const double top_k_, top_p_, barred_;
  const int64_t size_;
  T* const weights_;
  double* const block_sums_;
  T moment_ = 0;  // the sum of each weight times its logarithm to base 2
  int64_t likeliest_ = 0;
};

}  // namespace

std::string FM_ISA::run_categorical(const RowProblem& problem, const RowArguments& arguments) {
  const bool wide = problem.arrays[kLogits].dtype == Dtype::kFloat64;
  const auto run = [&](RowCursor& at, int64_t count) -> std::string {
    const int64_t row = wide ? Drawer<double>(problem, arguments).run(at, count)
                             : Drawer<float>(problem, arguments).run(at, count);
    if (row < 0) return {};
    return row_fault(row, problem.options[0] == kWeights
                              ? "of probabilities that are negative, not finite or all 0"
                              : "with NaN, +inf or no finite value that may be drawn");
  };
  return for_runs_of_rows(problem, arguments, problem.width + 32, run);
}

}  // namespace fm
