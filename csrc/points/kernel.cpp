// Applies one operation of a manifold to each point. Tiles are staged in L1, with a point in each
// lane. fmkernels/_kernels/points/reference.py is the specification.
#include "elementwise/noise.h"
#include "instruction_sets.h"
#include "points/manifolds.h"
#include "rows/matrices.h"
#include "rows/walk.h"
#include "runtime/fresh_pages.h"

namespace fm {
namespace {

// The orders of all these match the reference's.
enum Array { kFirst, kSecond, kThird, kShare, kRate, kPoint, kTangent, kArrays };
enum Manifold { kSphere, kTorus, kRotations };
enum Operation { kSettle, kProject, kExp, kLog, kProjectTangent, kPath, kPullBack };
enum Source { kGiven, kNormal, kSeed };
enum Option { kManifold, kOperation, kSource, kNames };

constexpr int kElementsPerTile = 768, kMostPrefetchedDims = 256;
constexpr double kFarthest = 0.1;

// Of `Dims` vectors that hold rows end to end, one coordinate; or the reverse. Each step takes the
// lanes that lie in one more of the vectors.
template <int Dims, int Wanted, int From, bool ToRows>
struct Gather {
  static constexpr int lane(int i, int lanes) {
    const int flat = ToRows ? Wanted * lanes + i : i * Dims + Wanted;
    const int vector = ToRows ? flat % Dims : flat / lanes;
    const int place = ToRows ? flat / Dims : flat % lanes;
    return vector == From ? lanes + place : From == 1 && vector == 0 ? place : i;
  }
};

template <int Dims, bool ToRows, int Wanted = 0, class V>
FM_INLINE void regroup(const V* from, V* to) {
  V value = from[0];
  if constexpr (Dims >= 2) value = shuffle<Gather<Dims, Wanted, 1, ToRows>>(value, from[1]);
  if constexpr (Dims == 3) value = shuffle<Gather<Dims, Wanted, 2, ToRows>>(value, from[2]);
  to[Wanted] = value;
  if constexpr (Wanted + 1 < Dims) regroup<Dims, ToRows, Wanted + 1>(from, to);
}

// Rows of so few coordinates are read and written without passing their ends.
constexpr bool is_regrouped(int dims) { return dims >= 1 && dims <= 3; }

// A transpose reads across rows, which the processor's own prefetcher follows only if they are
// long.
template <class T>
FM_INLINE void fetch_next_rows(const T* rows, int pitch, int dims) {
  if (dims < kLanes<T> || dims > kMostPrefetchedDims) return;
  for (int row = kLanes<T>; row < 2 * kLanes<T>; ++row) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(rows) + sizeof(T) * row * pitch;
    for (size_t byte = 0; byte < dims * sizeof(T); byte += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(start + byte));
    }
  }
}

template <int Dims, class T>
FM_INLINE void into_lanes(const T* rows, int pitch, int dims, Vec<T>* to) {
  if constexpr (is_regrouped(Dims)) {
    Vec<T> loaded[Dims];
    unrolled<Dims>([&](int d) FM_LAMBDA { loaded[d] = load<Vec<T>>(rows + d * kLanes<T>); });
    regroup<Dims, false>(loaded, to);
  } else {
    fetch_next_rows(rows, pitch, dims);
    transpose(rows, pitch, kLanes<T>, dims, reinterpret_cast<T*>(to), kLanes<T>);
  }
}

template <int Dims, class T>
FM_INLINE void into_rows(const Vec<T>* from, int dims, T* rows) {
  if constexpr (is_regrouped(Dims)) {
    Vec<T> stored[Dims];
    regroup<Dims, true>(from, stored);
    unrolled<Dims>([&](int d) FM_LAMBDA { store(rows + d * kLanes<T>, stored[d]); });
  } else {
    fetch_next_rows(rows, dims, dims);
    transpose(reinterpret_cast<const T*>(from), kLanes<T>, dims, kLanes<T>, rows, dims);
  }
}

// Each array's rows, with room for a whole vector of points past `count`.
template <class T>
struct Tile {
  T* rows[kArrays];
  int pitches[kArrays];
  T offsets[2], slopes[2];  // of the two coefficients; an absent array leaves the offset
  int count, dims;
  Operation operation;
  bool is_normal;
  Vec<T>* lanes[3];  // for the inputs, and then the outputs
};

// Returns the first input that has a point off the manifold, or -1. `each(stage)` takes points
// through one stage.
template <class T, class Geometry, class Each>
FM_INLINE int run_stages(const Tile<T>& tile, const Geometry& geometry, Each each) {
  using V = Vec<T>;
  constexpr int kDims = Geometry::kDims, kTangentDims = kDims == 9 ? 3 : kDims;
  const int dims = geometry.dims(), tangent_dims = geometry.tangent_dims();
  const Operation operation = tile.operation;
  const auto coefficient = [&](int k, int at) FM_LAMBDA {
    const T* factors = tile.rows[kShare + k];
    return tile.offsets[k] + (factors ? tile.slopes[k] * load<V>(factors + at) : V{});
  };
  const bool takes_tangent = operation == kExp || operation == kProjectTangent;
  const bool takes_point = tile.rows[kSecond] && !takes_tangent;

  const auto is_near = [&](int k) FM_LAMBDA {
    V farthest{};
    each([&](int at, V* x, V* y, V*) FM_LAMBDA {
      V* const point = k == kFirst ? x : y;
      into_lanes<kDims>(tile.rows[k] + at * tile.pitches[k], tile.pitches[k], dims, point);
      if (operation == kProject) return geometry.project(point);
      if (tile.is_normal && k == kFirst) return geometry.from_normal(point);
      const V distance = geometry.settle(point);
      farthest = max(iota<V>() < T(tile.count - at) ? distance : V{}, farthest);
    });
    return !any_lane(farthest > T(kFarthest * kFarthest));
  };
  if (!is_near(kFirst)) return kFirst;
  if (takes_point && !is_near(kSecond)) return kSecond;
  if (takes_tangent || operation == kPullBack) {
    const int k = takes_tangent ? kSecond : kThird, pitch = tile.pitches[k];
    each([&](int at, V* x, V* u, V* v) FM_LAMBDA {
      const auto project = [&](V* tangent, const V* point) FM_LAMBDA {
        into_lanes<kTangentDims>(tile.rows[k] + at * pitch, pitch, tangent_dims, tangent);
        geometry.tangent(tangent, point);
      };
      takes_tangent ? project(u, x) : project(v, u);
    });
  }
  if (operation == kPullBack) {
    each([&](int, V* x, V* y, V* v) FM_LAMBDA { geometry.pull_back(y, x, v); });
  } else if (takes_point) {
    each([&](int, V* x, V* y, V*) FM_LAMBDA { geometry.log(y, x); });
  }
  if (operation == kExp || operation == kPath) {
    each([&](int at, V* x, V* u, V*) FM_LAMBDA { geometry.move(x, u, coefficient(0, at)); });
  }
  if (tile.rows[kPoint]) {
    each([&](int at, V* x, V*, V*) FM_LAMBDA {
      geometry.store(x);
      into_rows<kDims>(x, dims, tile.rows[kPoint] + at * dims);
    });
  }
  if (tile.rows[kTangent]) {
    each([&](int at, V*, V* u, V*) FM_LAMBDA {
      Coordinates<V, kTangentDims>{tangent_dims}.scale(u, coefficient(1, at));
      into_rows<kTangentDims>(u, tangent_dims, tile.rows[kTangent] + at * tangent_dims);
    });
  }
  return -1;
}

// Each stage is a loop of its own: as one, the chain of roots and quotients is too long for the
// processor to overlap.
template <class T, class Geometry>
__attribute__((noinline)) int apply(const Tile<T> tile) {
  const Geometry geometry{tile.dims};
  return run_stages(tile, geometry, [&](auto stage) FM_LAMBDA {
    for (int at = 0, place = 0; at < tile.count; at += kLanes<T>, place += geometry.dims()) {
      stage(at, tile.lanes[0] + place, tile.lanes[1] + place, tile.lanes[2] + place);
    }
  });
}

// Angles have no such chain, so they go through all stages in registers.
template <class T, int Dims>
__attribute__((noinline)) int apply_to_angles(const Tile<T> tile) {
  for (int at = 0; at < tile.count; at += kLanes<T>) {
    Vec<T> x[Dims] = {}, y[Dims] = {}, v[Dims] = {};
    run_stages(tile, Torus<Vec<T>, Dims>{}, [&](auto stage) FM_LAMBDA { stage(at, x, y, v); });
  }
  return -1;
}

template <class T>
auto function_for(Manifold manifold, int dims) {
  using V = Vec<T>;
  if (manifold == kRotations) return apply<T, Rotations<V>>;
  if (manifold == kSphere) return dims == 3 ? apply<T, Sphere<V, 3>> : apply<T, Sphere<V, 0>>;
  return dims == 1   ? apply_to_angles<T, 1>
         : dims == 2 ? apply_to_angles<T, 2>
         : dims == 3 ? apply_to_angles<T, 3>
                     : apply<T, Torus<V, 0>>;
}

std::string off_manifold(const RowProblem& problem, int input) {
  const std::string names(problem.options.begin() + kNames, problem.options.end());
  const size_t gap = names.find(' ');
  return (input ? names.substr(gap + 1) : names.substr(0, gap)) + " has a point that is far from " +
         (problem.options[kManifold] == kSphere ? "the unit sphere" : "any rotation") +
         "; the manifold's project gives the nearest one on it";
}

template <class T>
std::string run_tiles(const RowProblem& problem, const RowArguments& arguments, RowCursor& at,
                      int64_t count) {
  const auto& options = problem.options;
  const int dims = problem.width, tangent_dims = options[kManifold] == kRotations ? 3 : dims;
  const auto function = function_for<T>(Manifold(options[kManifold]), dims);
  Tile<T> tile{};
  tile.dims = dims;
  tile.operation = Operation(options[kOperation]);
  tile.is_normal = options[kSource] != kGiven;
  for (int k : {0, 1}) {
    tile.offsets[k] = arguments.numbers[2 * k];
    tile.slopes[k] = arguments.numbers[2 * k + 1];
  }
  const bool takes_tangent = tile.operation == kExp || tile.operation == kProjectTangent;
  const int widths[kArrays] = {
      dims, takes_tangent ? tangent_dims : dims, tangent_dims, 1, 1, dims, tangent_dims};
  const int most = rounded_up(std::max(kElementsPerTile / dims, 1), kLanes<T>);
  const int64_t room = rounded_up(most * dims + 2 * kValuesPerDraw, 16);
  Vec<T>* memory = thread_buffer<Vec<T>, 0>((kArrays + 3) * room / kLanes<T>);
  for (int k = 0; k < 3; ++k) tile.lanes[k] = memory + (kArrays + k) * room / kLanes<T>;
  const bool draws = options[kSource] == kSeed;
  const bool stays_inside = is_regrouped(dims) && (dims == 3 || options[kManifold] == kTorus);

  for (; count > 0; count -= tile.count) {
    tile.count = std::min<int64_t>(most, count);
    if (at.left_in_run() * 4 >= most) tile.count = std::min<int64_t>(tile.count, at.left_in_run());
    const bool is_whole = tile.count % kLanes<T> == 0 && tile.count <= at.left_in_run();
    Matrix arrays[kArrays];
    bool is_staged[kArrays];
    for (int k = 0; k < kArrays; ++k) {
      const RowArray& array = problem.arrays[k];
      arrays[k] = {at.address(k), array.dtype, k < kPoint ? array.strides.back() : widths[k],
                   k < kPoint ? array.step : 1};
      const bool is_dense = (stays_inside || widths[k] == 1) &&
                            arrays[k].as_one_row(0, tile.count, widths[k], widths[k]);
      // Long rows are turned where they lie, however far apart.
      const bool is_long = !is_regrouped(widths[k]) && widths[k] >= kLanes<T> &&
                           arrays[k].step == 1 && arrays[k].row_step < (1 << 20);
      const bool in_place = is_whole && (is_dense || is_long) && array.dtype == kDtypeOf<T>;
      tile.pitches[k] = in_place ? arrays[k].row_step : widths[k];
      T* const own = in_place ? &at.at<T>(k) : reinterpret_cast<T*>(memory) + k * room;
      tile.rows[k] = at.has(k) ? own : nullptr;
      is_staged[k] = at.has(k) && !in_place;
    }
    if (draws) {
      const uint64_t first = int64_t(arguments.numbers[4]) + at.row() * dims;
      const auto counters = [&](int i) FM_LAMBDA { return iota<Longs>() + (first / 4 + i); };
      draw(at.at<uint64_t>(kFirst), counters, first % 4 + tile.count * dims, tile.rows[kFirst],
           [](int) {});
      tile.rows[kFirst] += first % 4;
    }
    for (int done = 0, run; done < tile.count; done += run, at.skip(run)) {
      run = std::min<int64_t>(tile.count - done, at.left_in_run());
      for (int k = draws; k < kPoint; ++k) {
        arrays[k].data = at.address(k);
        if (is_staged[k])
          stage(arrays[k], 0, run, widths[k], widths[k], tile.rows[k] + done * widths[k]);
      }
    }
    if (const int input = function(tile); input >= 0) return off_manifold(problem, input);
    for (int k : {kPoint, kTangent}) {
      if (is_staged[k]) unstage(arrays[k], 0, tile.count, widths[k], widths[k], tile.rows[k]);
    }
  }
  return {};
}

}  // namespace

std::string FM_ISA::run_points(const RowProblem& problem, const RowArguments& arguments) {
  const Dtype dtype = problem.arrays[arguments.data[kPoint] ? kPoint : kTangent].dtype;
  for (int k : {kPoint, kTangent}) {
    const int width = k == kTangent && problem.options[kManifold] == kRotations ? 3 : problem.width;
    if (arguments.data[k])
      advise_fresh_pages(arguments.data[k], problem.rows * width * element_size(dtype));
  }
  const auto run = dtype == Dtype::kFloat64 ? run_tiles<double> : run_tiles<float>;
  return for_runs_of_rows(
      problem, arguments, std::min<int64_t>(2 * problem.width, kElementsPerThread / 16),
      [&](RowCursor& at, int64_t count) { return run(problem, arguments, at, count); });
}

}  // namespace fm
