// Bertsekas's auction on integer costs. A row without a column takes the one whose cost plus price
// is least, and raises that price until it would as soon have its second choice, and by epsilon
// more. Once every row has a column, the total is within size * epsilon of the least.
#pragma once

#include <algorithm>
#include <climits>
#include <memory>
#include <numeric>
#include <vector>

#include "assignment/problem.h"
#include "runtime/fresh_pages.h"
#include "simd/simd.h"

namespace fm {
namespace {

// Prices stay below three times this, so a cost plus a price fits in 31 bits.
constexpr int32_t kDearest = 1 << 28;

class Auction {
 public:
  Auction(int size, const std::function<bool()>& cancelled)
      : size_(size),
        vectors_((size + kGroup * kWidth - 1) / (kGroup * kWidth) * kGroup),
        cancelled_(cancelled),
        costs_(new Ints[size_t(size) * vectors_]),
        prices_(vectors_, splat<Ints>(INT_MAX)),
        columns_(size),
        owners_(size),
        waiting_(size) {
    advise_fresh_pages(reinterpret_cast<char*>(costs_.get()), sizeof(Ints) * size * vectors_);
  }

  // Room for the costs of a row, from 0 to kDearest.
  int32_t* row_to_fill(int row) {
    std::fill_n(&costs_[size_t(row + 1) * vectors_ - kGroup], kGroup, Ints{});
    return reinterpret_cast<int32_t*>(&costs_[size_t(row) * vectors_]);
  }

  int32_t cost(int row, int column) const {
    return costs_[size_t(row) * vectors_ + column / kWidth][column % kWidth];
  }
  int32_t* prices() { return reinterpret_cast<int32_t*>(prices_.data()); }
  // That of the row's last bid.
  int column(int row) const { return columns_[row]; }

  // Frees every row, and takes bids until all have a column. Returns their number, or 0 if
  // cancelled.
  int64_t run(int32_t epsilon) {
    int32_t* const price = prices();
    const int32_t floor = *std::max_element(price, price + size_) - kDearest;
    for (int column = 0; column < size_; ++column)
      price[column] = std::max(price[column] - floor, 0);
    std::fill(owners_.begin(), owners_.end(), -1);
    std::iota(waiting_.begin(), waiting_.end(), 0);

    int64_t bids = 0;
    for (int count = size_; count > 0;) {
      int outbid = 0;
      bids += count;
      for (int k = 0; k < count; ++k) {
        const int row = waiting_[k];
        const auto [column, margin] = best_column(row, waiting_[k + 1 < count ? k + 1 : k]);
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
  static constexpr int kWidth = kLanes<int32_t>;
  static constexpr int kGroup = 8;  // vectors between two notes of where the best one lies
  static constexpr int kVectorsPerPoll = 1 << 19;

  // The best column of a row, and its lead over the second best. `next` will be scanned next.
  FM_INLINE std::pair<int, int32_t> best_column(int row, int next) const {
    const Ints* costs = &costs_[size_t(row) * vectors_];
    const Ints* ahead = &costs_[size_t(next) * vectors_];
    const Ints none = splat<Ints>(INT_MAX);
    Ints best = none, second = none, group{};
    for (int first = 0; first < vectors_; first += kGroup) {
      const Ints before = best;
#pragma GCC unroll 4
      for (int k = first; k < first + kGroup; k += 2) {
        __builtin_prefetch(ahead + k);
        const Ints a = costs[k] + prices_[k], b = costs[k + 1] + prices_[k + 1];
        const Ints low = min(a, b);
        second = min(second, min(max(a, b), max(best, low)));
        best = min(best, low);
      }
      group = best < before ? splat<Ints>(first) : group;
    }
    const Ints least = spread_min(best);
    const Ints places = group * kWidth + iota<Ints>();
    const Ints place = spread_min(best == least ? places : none);
    const int32_t runner_up = spread_min(places == place ? second : best)[0];

    const int first = place[0] / kWidth, lane = place[0] % kWidth;
    Ints found = splat<Ints>(first);
#pragma GCC unroll 8
    for (int k = first + 1; k < first + kGroup; ++k) {
      found = costs[k] + prices_[k] == least ? splat<Ints>(k) : found;
    }
    return {found[lane] * kWidth + lane, runner_up - least[0]};
  }

  const int size_, vectors_;
  const std::function<bool()>& cancelled_;
  // Past `size_`, costs are 0 and prices are INT_MAX.
  const std::unique_ptr<Ints[]> costs_;
  std::vector<Ints> prices_;
  std::vector<int> columns_, owners_, waiting_;
  int unpolled_ = 0;
};

}  // namespace
}  // namespace fm
