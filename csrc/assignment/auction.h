// Bertsekas's auction. A row without a column takes the one whose cost plus price is least, and
// raises that price until it would as soon have its second choice, and by epsilon more. Once every
// row has a column, the total is within size * epsilon of the least.
#pragma once

#include <algorithm>
#include <limits>
#include <numeric>

#include "assignment/costs.h"
#include "assignment/problem.h"

namespace fm {
namespace {

template <class Costs>
class Auction {
  using Value = typename Costs::Value;
  using V = Vec<Value>;

 public:
  Auction(const Costs& costs, int size, const std::function<bool()>& cancelled)
      : costs_(costs),
        size_(size),
        vectors_(vectors_in_row<Value>(size)),
        cancelled_(cancelled),
        prices_(vectors_),
        columns_(size),
        owners_(size),
        waiting_(size) {
    restart();
  }

  // For new costs.
  void restart() {
    std::fill(prices_.begin(), prices_.end(), splat<V>(kNone));
    std::fill_n(prices(), size_, 0);
    shortlists_.assign(size_ < Costs::kFewestForShortlists ? 0 : size_, {});
  }

  Value* prices() { return reinterpret_cast<Value*>(prices_.data()); }
  // That of the row's last bid.
  int column(int row) const { return columns_[row]; }

  // Frees every row, and takes bids until all have a column. Returns their number, or 0 if
  // cancelled.
  int64_t run(Value epsilon) {
    Value* const price = prices();
    const Value range = costs_.range(), floor = *std::max_element(price, price + size_) - range;
    for (int column = 0; column < size_; ++column) {
      price[column] = std::max<Value>(price[column] - floor, 0);
    }
    for (Shortlist& list : shortlists_) list.bound = std::max(list.bound - floor, -range);
    std::fill(owners_.begin(), owners_.end(), -1);
    std::iota(waiting_.begin(), waiting_.end(), 0);

    int64_t bids = 0;
    for (int count = size_; count > 0;) {
      int outbid = 0;
      bids += count;
      for (int k = 0; k < count; ++k) {
        const int row = waiting_[k], next = waiting_[k + 1 < count ? k + 1 : k];
        const auto [column, margin] =
            shortlists_.empty() ? by_scanning(row, next) : by_shortlist(row, next);
        price[column] += margin + epsilon;
        columns_[row] = column;
        waiting_[outbid] = std::exchange(owners_[column], row);
        outbid += waiting_[outbid] >= 0;
        if ((unpolled_ += vectors_) > kVectorsPerPoll) {
          unpolled_ = 0;
          if (cancelled_()) return 0;
        }
      }
      count = outbid;
    }
    return bids;
  }

 private:
  static constexpr int kWidth = kLanes<Value>, kBucketVectors = 4,
                       kBuckets = kBucketVectors * kWidth;
  static constexpr int kVectorsPerPoll = 1 << 19;
  static constexpr Value kNone = std::numeric_limits<Value>::max();

  // A row's best column, and a lower bound on its lead over the second best.
  using Bid = std::pair<int, Value>;

  // Prices only rise, so a column that is not listed never has a cost plus price below `bound`.
  struct Shortlist {
    Value bound = 0;
    int count = 0;
    uint16_t columns[kBuckets + 1];
    Value costs[kBuckets];
  };

  FM_INLINE Bid by_scanning(int row, int next) const {
    const auto costs = costs_.row(row);
    const V none = splat<V>(kNone);
    V best = none, second = none, group{};
    for (int first = 0; first < vectors_; first += kGroup) {
      const V before = best;
#pragma GCC unroll 4
      for (int k = first; k < first + kGroup; k += 2) {
        costs_.prefetch(next, k);
        const V a = costs(k) + prices_[k], b = costs(k + 1) + prices_[k + 1];
        const V low = min(a, b);
        second = min(second, min(max(a, b), max(best, low)));
        best = min(best, low);
      }
      group = best < before ? splat<V>(first) : group;
    }
    const V least = spread_min(best);
    const V places = group * Value(kWidth) + iota<V>();
    const V place = spread_min(best == least ? places : none);
    const Value runner_up = spread_min(places == place ? second : best)[0];

    const int first = int(place[0]) / kWidth, lane = int(place[0]) % kWidth;
    V found = splat<V>(first);
#pragma GCC unroll 8
    for (int k = first + 1; k < first + kGroup; ++k) {
      found = costs(k) + prices_[k] == least ? splat<V>(k) : found;
    }
    return {int(found[lane]) * kWidth + lane, runner_up - least[0]};
  }

  FM_INLINE Bid by_shortlist(int row, int next) {
    Shortlist& list = shortlists_[row];
    __builtin_prefetch(&shortlists_[next]);
    __builtin_prefetch(shortlists_[next].costs);
    for (bool is_fresh = false;; is_fresh = true) {
      Value best = kNone, second = list.bound;
      int column = 0;
      for (int k = 0; k < list.count; ++k) {
        const Value value = list.costs[k] + prices()[list.columns[k]];
        second = min(second, max(value, best));
        column = value < best ? list.columns[k] : column;
        best = min(best, value);
      }
      if (is_fresh || best < list.bound) return {column, max<Value>(second - best, 0)};
      refresh(row, next, list);
    }
  }

  // Columns fall into buckets by their index. A bucket's best is listed if it is no worse than the
  // runner-up of every bucket.
  __attribute__((noinline)) void refresh(int row, int next, Shortlist& list) const {
    const auto costs = costs_.row(row);
    V best[kBucketVectors], second[kBucketVectors], where[kBucketVectors] = {}, place{};
    unrolled<kBucketVectors>([&](int k) FM_LAMBDA { best[k] = second[k] = splat<V>(kNone); });
    for (int first = 0; first < vectors_; first += kBucketVectors, place += Value(kBuckets)) {
      unrolled<kBucketVectors>([&](int k) FM_LAMBDA {
        costs_.prefetch(next, first + k);
        const V value = costs(first + k) + prices_[first + k];
        second[k] = min(second[k], max(value, best[k]));
        where[k] = value < best[k] ? place : where[k];
        best[k] = min(best[k], value);
      });
    }
    Value values[kBuckets], places[kBuckets];
    unrolled<kBucketVectors>([&](int k) FM_LAMBDA {
      store(values + k * kWidth, best[k]);
      store(places + k * kWidth, where[k]);
      second[0] = min(second[0], second[k]);
    });
    const Value bound = list.bound = min(spread_min(second[0])[0], 5 * costs_.range());
    int count = 0;
    for (int k = 0; k < kBuckets; ++k) {
      list.columns[count] = int(places[k]) + k;
      count += (values[k] <= bound) & (values[k] != kNone);
    }
    list.count = count;
    for (int k = 0; k < count; ++k) list.costs[k] = costs_.at(row, list.columns[k]);
  }

  const Costs& costs_;
  const int size_, vectors_;
  const std::function<bool()>& cancelled_;
  std::vector<V> prices_;  // kNone past `size_`
  std::vector<int> columns_, owners_, waiting_;
  std::vector<Shortlist> shortlists_;
  int unpolled_ = 0;
};

}  // namespace
}  // namespace fm
