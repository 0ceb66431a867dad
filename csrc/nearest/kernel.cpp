// For each query, the point of the highest score, and its lead over the next. Each lane is a query.
// fmkernels/_kernels/nearest/reference.py is the specification.
#include <algorithm>

#include "instruction_sets.h"
#include "simd/functions.h"

namespace fm {
namespace {

// All are dense.
enum Array { kQueries, kPoints, kPotential, kSpans, kIndex, kLead };
enum Option { kPointCount, kDims };

// Scores are held for kPointsAtOnce points by kColumns vectors of queries.
constexpr int kPointsAtOnce = 6, kColumns = kVectorRegisters == 32 ? 4 : 2;

template <class T>
class Tile {
  using V = Vec<T>;
  using Indices = decltype(V{} < V{});

 public:
  static constexpr int kSize = kColumns * kLanes<T>;

  Tile(const RowProblem& problem, const RowArguments& arguments)
      : arguments_(arguments),
        count_(problem.options[kPointCount]),
        dims_(problem.options[kDims]),
        coordinates_(dims_ * kColumns) {}

  void run(int64_t first, int size) {
    int64_t begin = count_, end = 0;
    bool has_one_span = true;
    for (int i = 0; i < kSize; ++i) {
      const int64_t query = first + std::min(i, size - 1);
      const int c = i / kLanes<T>, lane = i % kLanes<T>;
      const T* row = data<T>(kQueries) + query * dims_;
      for (int64_t d = 0; d < dims_; ++d) coordinates_[d * kColumns + c][lane] = row[d];
      const int64_t* spans = data<int64_t>(kSpans);
      const int64_t low = spans ? std::clamp<int64_t>(spans[2 * query], 0, count_) : 0;
      const int64_t high = spans ? std::clamp(spans[2 * query + 1], low, count_) : count_;
      has_one_span &= i == 0 || (low == begin && high == end);
      begin = std::min(begin, low);
      end = std::max(end, high);
      index_[c][lane] = low_[c][lane] = low;
      high_[c][lane] = high;
      best_[c][lane] = second_[c][lane] = -kInfinite<T>;
    }
    if (!has_one_span) {
      scan<kPointsAtOnce, true, 0>(begin, end);
    } else if (dims_ == 2) {
      scan<kPointsAtOnce, false, 2>(begin, end);
    } else {
      scan<kPointsAtOnce, false, 0>(begin, end);
    }
    for (int i = 0; i < size; ++i) {
      const int c = i / kLanes<T>, lane = i % kLanes<T>;
      data<int64_t>(kIndex)[first + i] = index_[c][lane];
      data<T>(kLead)[first + i] = best_[c][lane] - second_[c][lane];
    }
  }

 private:
  template <class U>
  U* data(int array) const {
    return reinterpret_cast<U*>(arguments_.data[array]);
  }

  // Dims is 0 where it is known only at run time.
  template <int Rows, bool Masked, int Dims>
  __attribute__((noinline)) void scan(int64_t at, int64_t end) {
    const int64_t dims = Dims ? Dims : dims_;
    const T *points = data<T>(kPoints), *potential = data<T>(kPotential);
    const V* coordinates = coordinates_.data();
    for (; at + Rows <= end; at += Rows) {
      V scores[Rows][kColumns];
      const auto each = [&](auto action) FM_LAMBDA {
        unrolled<Rows * kColumns>([&](int i) FM_LAMBDA { action(i / kColumns, i % kColumns); });
      };
      each([&](int r, int c) FM_LAMBDA { scores[r][c] = splat<V>(potential[at + r]); });
      const T* row = points + at * dims;
      for (int64_t d = 0; d < dims; ++d) {
        V column[kColumns];
        unrolled<kColumns>([&](int c)
                               FM_LAMBDA { column[c] = opaque(coordinates[d * kColumns + c]); });
        each([&](int r, int c) FM_LAMBDA { scores[r][c] += row[r * dims + d] * column[c]; });
      }
      const Indices place = splat<Indices>(at);
      if constexpr (Masked) {
        each([&](int r, int c) FM_LAMBDA {
          const Indices inside = (place + r >= low_[c]) & (place + r < high_[c]);
          scores[r][c] = inside ? scores[r][c] : splat<V>(-kInfinite<T>);
        });
      }
      // Most points are far from every query's best two.
      V gain = splat<V>(-kInfinite<T>);
      unrolled<kColumns>([&](int c) FM_LAMBDA {
        V top = scores[0][c];
        unrolled<Rows - 1>([&](int r) FM_LAMBDA { top = max(scores[r + 1][c], top); });
        gain = max(top - second_[c], gain);
      });
      if (__builtin_expect(!any_lane(gain > 0), true)) continue;
      each([&](int r, int c) FM_LAMBDA {
        const V score = scores[r][c];
        index_[c] = score > best_[c] ? place + r : index_[c];
        second_[c] = max(min(score, best_[c]), second_[c]);
        best_[c] = max(score, best_[c]);
      });
    }
    if constexpr (Rows > 1) scan<1, true, 0>(at, end);
  }

  const RowArguments& arguments_;
  const int64_t count_, dims_;
  std::vector<V> coordinates_;
  V best_[kColumns], second_[kColumns];
  Indices index_[kColumns], low_[kColumns], high_[kColumns];
};

template <class T>
void run_tiles(const RowProblem& problem, const RowArguments& arguments) {
  constexpr int kSize = Tile<T>::kSize;
  const bool shares =
      problem.rows > kSize && problem.rows * problem.width > 16 * kElementsPerThread;
#pragma omp parallel num_threads(shares ? arguments.threads : 1)
  {
    Tile<T> tile(problem, arguments);
#pragma omp for schedule(dynamic) nowait
    for (int64_t first = 0; first < problem.rows; first += kSize) {
      tile.run(first, std::min<int64_t>(kSize, problem.rows - first));
    }
  }
}

}  // namespace

std::string FM_ISA::run_nearest(const RowProblem& problem, const RowArguments& arguments) {
  const bool wide = problem.arrays[kQueries].dtype == Dtype::kFloat64;
  (wide ? run_tiles<double> : run_tiles<float>)(problem, arguments);
  return {};
}

}  // namespace fm
