// An online softmax over tiles of points. A tile stays in L1 while a group of queries visits it.
#include <algorithm>
#include <cmath>
#include <limits>

#include "instruction_sets.h"
#include "simd/functions.h"

namespace fm {
namespace {

constexpr int kTileBytes = 2048;  // of each coordinate
constexpr int kQueriesPerGroup = 128;
// In powers of two, a weight that is lost beside a weight of 1, however many there are.
template <class T>
constexpr int kNegligible = std::is_same_v<T, float> ? -64 : -96;

// Logits whose terms are no larger than this lose little to rounding when expanded.
constexpr double kLargestExpandedTerm = 1024;

// 2^x for x <= 0, but no less than is negligible.
template <class T>
FM_INLINE Vec<T> exp2(Vec<T> x) {
  return exp2_in_range(max(splat<Vec<T>>(kNegligible<T>), x));
}

template <class T, int Dims>
struct PointTile {
  static constexpr int kVectors = kTileBytes / kVectorBytes, kSize = kVectors * kLanes<T>;
  Vec<T> coordinates[kVectors][Dims + 1];  // and last the squared norm
  double radius;
  int vectors;
  Vec<T> last_bias;  // minus infinity in the lanes past the last point

  void fill(const T* points, int count) {
    vectors = (count + kLanes<T> - 1) / kLanes<T>;
    for (int i = 0; i < vectors * kLanes<T>; ++i) {
      for (int d = 0; d < Dims; ++d) {
        coordinates[i / kLanes<T>][d][i % kLanes<T>] = points[std::min(i, count - 1) * Dims + d];
      }
    }
    Vec<T> largest{};
    for (int i = 0; i < vectors; ++i) {
      Vec<T> square{};
      for (int d = 0; d < Dims; ++d) square += coordinates[i][d] * coordinates[i][d];
      largest = max(largest, coordinates[i][Dims] = square);
    }
    radius = std::sqrt(spread_max(largest)[0]);
    const Vec<T> index = iota<Vec<T>>() + T((vectors - 1) * kLanes<T>);
    last_bias = index < T(count) ? Vec<T>{} : splat<Vec<T>>(-INFINITY);
  }
};

template <class T, int Dims>
class Softmax {
 public:
  void start(const T* query) {
    query_ = query;
    const double curvature = query[2 * Dims];
    for (int d = 0; d < Dims; ++d) {
      const double anchor = query[d], slope = query[Dims + d];
      slopes_at_origin_[d] = slope - 2 * curvature * anchor;
      steepness_ += double(slopes_at_origin_[d]) * slopes_at_origin_[d];
      logit_at_origin_ += anchor * (curvature * anchor - slope);
    }
    steepness_ = std::sqrt(steepness_);
  }

  void add(const PointTile<T, Dims>& tile) {
    const double term = tile.radius * (steepness_ - query_[2 * Dims] * tile.radius);
    term <= kLargestExpandedTerm ? add<true>(tile) : add<false>(tile);
  }

  void write(double* result) const {
    for (int d = 0; d < Dims; ++d) result[d] = moments_[d] / mass_;
    result[Dims] = peak_ + std::log2(mass_);
  }

 private:
  // Offsets from the anchor are accurate anywhere. Expanded about the origin, they take half the
  // work.
  template <bool Expanded>
  __attribute__((noinline)) void add(const PointTile<T, Dims>& tile) {
    using V = Vec<T>;
    V anchor[Dims], slope[Dims], logits[PointTile<T, Dims>::kVectors];
    for (int d = 0; d < Dims; ++d) {
      anchor[d] = splat<V>(query_[d]);
      slope[d] = splat<V>(Expanded ? slopes_at_origin_[d] : query_[Dims + d]);
    }
    const V curvature = splat<V>(query_[2 * Dims]);
    if (tile.vectors < 1) __builtin_unreachable();
    V highest = splat<V>(std::numeric_limits<T>::lowest());
#pragma GCC unroll 2
    for (int i = 0; i < tile.vectors; ++i) {
      const V* point = tile.coordinates[i];
      V logit = Expanded ? curvature * point[Dims] : V{};
      for (int d = 0; d < Dims; ++d) {
        const V offset = point[d] - anchor[d];
        logit += Expanded ? point[d] * slope[d] : offset * (curvature * offset + slope[d]);
      }
      highest = max(highest, logits[i] = logit);
    }
    logits[tile.vectors - 1] += tile.last_bias;
    const V top = spread_max(highest);
    const double peak = top[0] + (Expanded ? logit_at_origin_ : 0);
    if (peak < peak_ + kNegligible<T>) return;

    // A loop of its own, as its long chain would stall the sums.
    V* const weights = logits;
    for (int i = 0; i < tile.vectors; ++i) weights[i] = exp2<T>(logits[i] - top);
    V mass{}, moments[Dims] = {};
#pragma GCC unroll 2
    for (int i = 0; i < tile.vectors; ++i) {
      const V *point = tile.coordinates[i], weight = weights[i];
      mass += weight;
      for (int d = 0; d < Dims; ++d)
        moments[d] += weight * (Expanded ? point[d] : point[d] - anchor[d]);
    }
    const double ratio = std::exp2(-std::abs(peak - peak_)), tile_mass = spread_sum(mass)[0];
    const double decay = peak > peak_ ? ratio : 1, gain = peak > peak_ ? 1 : ratio;
    peak_ = max(peak_, peak);
    mass_ = decay * mass_ + gain * tile_mass;
    for (int d = 0; d < Dims; ++d) {
      const double moment = spread_sum(moments[d])[0] - (Expanded ? tile_mass * query_[d] : 0);
      moments_[d] = decay * moments_[d] + gain * moment;
    }
  }

  const T* query_;
  T slopes_at_origin_[Dims];
  double steepness_ = 0, logit_at_origin_ = 0;
  double peak_ = -INFINITY, mass_ = 0, moments_[Dims] = {};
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
  for (int k = 0; k < count; ++k) sums[k].start(queries + k * (2 * Dims + 1));
  for (int64_t start = 0; start < problem.point_count; start += tile.kSize) {
    tile.fill(points + start * Dims, std::min<int64_t>(tile.kSize, problem.point_count - start));
    for (int k = 0; k < count; ++k) sums[k].add(tile);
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
