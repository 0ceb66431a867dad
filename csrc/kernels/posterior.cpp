// An online softmax over tiles of points. A tile stays in L1 while a group of queries visits it.
#include <algorithm>
#include <cmath>
#include <limits>

#include "instruction_sets.h"
#include "kernels/series.h"

namespace fm {
namespace {

constexpr int kTileBytes = 2048;  // of each coordinate
constexpr int kQueriesPerGroup = 128;
// In powers of two, a weight that is lost beside a weight of 1, however many there are.
template <class T>
constexpr int kNegligible = std::is_same_v<T, float> ? -64 : -96;

// 2^x for x <= 0, and 0 where that is negligible.
template <class T>
FM_INLINE Vec<T> exp2(Vec<T> x) {
  constexpr auto kSeries = power_of_two_series<std::is_same_v<T, float> ? 7 : 14>();
  constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
  // Adding this rounds to an integer, and leaves that plus the exponent's bias in the low bits.
  constexpr T kRounder = T(3LL << (kMantissaBits - 1)) + std::numeric_limits<T>::max_exponent - 1;
  using Bits = Vec<std::conditional_t<std::is_same_v<T, float>, uint32_t, uint64_t>>;
  const Vec<T> shifted = x + kRounder;
  const Vec<T> power =
      polynomial(kSeries, x - (shifted - kRounder)) * (Vec<T>)((Bits)shifted << kMantissaBits);
  return x < kNegligible<T> ? Vec<T>{} : power;
}

template <class T, int Dims>
struct PointTile {
  static constexpr int kVectors = kTileBytes / kVectorBytes, kSize = kVectors * kLanes<T>;
  Vec<T> coordinates[kVectors][Dims];
  int vectors;
  Vec<T> last_bias;  // minus infinity in the lanes past the last point

  void fill(const T* points, int count) {
    vectors = (count + kLanes<T> - 1) / kLanes<T>;
    for (int i = 0; i < vectors * kLanes<T>; ++i) {
      for (int d = 0; d < Dims; ++d) {
        coordinates[i / kLanes<T>][d][i % kLanes<T>] = points[std::min(i, count - 1) * Dims + d];
      }
    }
    const Vec<T> index = iota<Vec<T>>() + T((vectors - 1) * kLanes<T>);
    last_bias = index < T(count) ? Vec<T>{} : splat<Vec<T>>(-INFINITY);
  }
};

template <class T, int Dims>
class Softmax {
 public:
  __attribute__((noinline)) void add(const PointTile<T, Dims>& tile, const T* query) {
    using V = Vec<T>;
    V anchor[Dims], slope[Dims], logits[tile.kVectors];
    for (int d = 0; d < Dims; ++d)
      anchor[d] = splat<V>(query[d]), slope[d] = splat<V>(query[Dims + d]);
    const V curvature = splat<V>(query[2 * Dims]);
    V highest = splat<V>(peak_);
#pragma GCC unroll 2
    for (int i = 0; i < tile.vectors; ++i) {
      V logit;
      for (int d = 0; d < Dims; ++d) {
        const V offset = tile.coordinates[i][d] - anchor[d];
        const V term = offset * (curvature * offset + slope[d]);
        logit = d ? logit + term : term;
      }
      logits[i] = logit;
      highest = max(highest, logit);
    }
    logits[tile.vectors - 1] += tile.last_bias;

    const T peak = -spread_min(-highest)[0];
    V mass{}, moments[Dims] = {};
#pragma GCC unroll 2
    for (int i = 0; i < tile.vectors; ++i) {
      const V weight = exp2<T>(logits[i] - peak);
      mass += weight;
      for (int d = 0; d < Dims; ++d) moments[d] += weight * (tile.coordinates[i][d] - anchor[d]);
    }
    const double decay = peak == peak_ ? 1 : std::exp2(double(peak_) - peak);
    peak_ = peak;
    mass_ = mass_ * decay + spread_sum(mass)[0];
    for (int d = 0; d < Dims; ++d) moments_[d] = moments_[d] * decay + spread_sum(moments[d])[0];
  }

  void write(double* result) const {
    for (int d = 0; d < Dims; ++d) result[d] = moments_[d] / mass_;
    result[Dims] = peak_ + std::log2(mass_);
  }

 private:
  T peak_ = std::numeric_limits<T>::lowest();
  double mass_ = 0, moments_[Dims] = {};
};

template <class T, int Dims = 1>
void run_group(const PosteriorProblem& problem, int64_t first, int count) {
  if constexpr (Dims < kMostPosteriorDims) {
    if (problem.dims > Dims) return run_group<T, Dims + 1>(problem, first, count);
  }
  const T* points = static_cast<const T*>(problem.points);
  const T* queries = static_cast<const T*>(problem.queries) + first * (2 * Dims + 1);
  PointTile<T, Dims> tile;
  Softmax<T, Dims> sums[kQueriesPerGroup];
  for (int64_t start = 0; start < problem.point_count; start += tile.kSize) {
    tile.fill(points + start * Dims, std::min<int64_t>(tile.kSize, problem.point_count - start));
    for (int k = 0; k < count; ++k) sums[k].add(tile, queries + k * (2 * Dims + 1));
  }
  for (int k = 0; k < count; ++k) sums[k].write(problem.results + (first + k) * (Dims + 1));
}

}  // namespace

void FM_ISA::run_posterior(const PosteriorProblem& problem) {
  const int64_t queries = problem.query_count;
  const int group = std::min<int64_t>(kQueriesPerGroup, queries / problem.threads + 1);
#pragma omp parallel for schedule(dynamic) num_threads(problem.threads)
  for (int64_t first = 0; first < queries; first += group) {
    const int count = std::min<int64_t>(group, queries - first);
    (problem.wide ? run_group<double> : run_group<float>)(problem, first, count);
  }
}

}  // namespace fm
