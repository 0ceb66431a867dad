// Draws from a vector of short rows at once.
#pragma once

#include "rows/lanes.h"

namespace fm {
namespace {

template <class T>
class ShortRows {
 public:
  using V = Vec<T>;
  using Doubles = Vec<double>;

  // Of one row: its place in the call, and where its results go.
  struct Request {
    int64_t row;
    int64_t* token;
    T* confidence;  // or null
  };

  explicit ShortRows(int width) : lanes_(width) {}

  bool is_full() const { return count_ == kLanes<T>; }

  // Returns where the row's values go.
  T* add(const Request& request, double uniform) {
    requests_[count_] = request;
    uniforms_[count_] = uniform;
    return lanes_.row(count_++);
  }

  // `weigh(values, peaks)` gives weights. Returns the first row that cannot be drawn from, or -1.
  template <class Weigh>
  FM_INLINE int64_t draw(Weigh weigh) {
    const int count = std::exchange(count_, 0);
    if (!count) return -1;
    const V peaks = lanes_.turn(count);
    const int width = lanes_.width;
    for (int k = 0; k < width; ++k) lanes_.columns[k] = weigh(lanes_.columns[k], peaks);
    const T* const weights = reinterpret_cast<const T*>(lanes_.columns);

    for (int first = 0; first < count; first += kLanes<double>) {
      const auto column = [&](int k) FM_LAMBDA {
        return load_as_doubles(weights + k * kLanes<T> + first);
      };
      Doubles total{}, before{}, tokens{};
      for (int k = 0; k < width; ++k) total += column(k);
      const Doubles mass = load<Doubles>(uniforms_ + first) * total;
      for (int k = 0; k < width; before += column(k++)) {
        tokens = (before <= mass) & (column(k) > 0) ? splat<Doubles>(k) : tokens;
      }
      for (int lane = 0; lane < std::min(kLanes<double>, count - first); ++lane) {
        const auto [row, token, confidence] = requests_[first + lane];
        if (!(total[lane] > 0 && total[lane] < kInfinite<T>)) return row;
        *token = tokens[lane];
        if (confidence) *confidence = weights[*token * kLanes<T> + first + lane] / total[lane];
      }
    }
    return -1;
  }

 private:
  RowsInLanes<T> lanes_;
  int count_ = 0;
  Request requests_[kLanes<T>];
  double uniforms_[kLanes<T>] = {};
};

}  // namespace
}  // namespace fm
