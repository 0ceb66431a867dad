#include "elementwise/pass.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <stdexcept>

namespace fm {
namespace {

// Tiles that are a multiple of this have no partial block on any instruction set.
constexpr int kWidestBlock = 64;
// Below this length, a copy for each run loses to a plain gather.
constexpr int kShortestRun = 4;
// Below this length, a coefficient is better spread over its elements than taken for each run.
constexpr int kShortestRepeat = 24;

// About a usual last-level cache. What a virtual machine reports is the host's whole.
constexpr int64_t kCachedBytes = 30 << 20;

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

int64_t product(const std::vector<int64_t>& sizes, int first, int last) {
  return std::accumulate(sizes.begin() + first, sizes.begin() + last, int64_t{1},
                         std::multiplies<>());
}

std::vector<CounterMap> map_counters(const std::vector<int64_t>& offsets) {
  std::vector<int> order(offsets.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return offsets[a] < offsets[b]; });
  std::vector<CounterMap> maps(4);
  for (int phase = 0; phase < 4; ++phase) {
    auto& [counters, places] = maps[phase];
    places.resize(offsets.size());
    for (int element : order) {
      const uint64_t index = offsets[element] + phase;
      if (counters.empty() || counters.back() != index / 4) counters.push_back(index / 4);
      places[element] = 4 * (counters.size() - 1) + index % 4;
    }
    counters.resize(ceil_div(counters.size(), kMostCountersPerDraw) * kMostCountersPerDraw);
  }
  return maps;
}

}  // namespace

Pass::Pass(int formula, bool wide, std::vector<int64_t> sizes_, int kept,
           const std::vector<ArraySpec>& array_specs,
           const std::vector<std::array<int, 3>>& term_specs, std::vector<int> results_)
    : formula(static_cast<Formula>(formula)),
      wide(wide),
      sizes(std::move(sizes_)),
      results(std::move(results_)),
      operand_count(array_specs.size() - results.size()) {
  if (array_specs.size() > kMaxArrays || term_specs.size() > kMaxTerms) {
    throw std::invalid_argument("too many operands or terms for one pass");
  }
  const int rank = sizes.size();
  elements = product(sizes, 0, rank);
  group_size = product(sizes, kept, rank);
  for (const auto& [form, factor, source] : term_specs) terms.push_back({form, factor, source});
  lay_out(array_specs, kept, kMinTile, kMaxTile);
  // The sum of a sample must not depend on the size of its batch.
  if (linear_run && !draws_noise && elements >= 8 * kLongTile && !(has_sums && kept)) {
    lay_out(array_specs, kept, kLongTile / 4, kLongTile);
    // A buffer must hold a coefficient for each run.
    if (linear_run < kLongTile / kMaxTile) lay_out(array_specs, kept, kMinTile, kMaxTile);
  }
  // A second output should still find its sources in L2.
  if (linear_run == kWholeTile && !has_sums && !draws_noise) {
    joined_tiles = results.size() == 1 ? 1024 : kLongTile / (chunk * inner);
  }
}

void Pass::lay_out(const std::vector<ArraySpec>& array_specs, int kept, int shortest_tile,
                   int longest_tile) {
  const int rank = sizes.size();
  // A tile has one seed.
  choose_tile(std::any_of(array_specs.begin(), array_specs.end(),
                          [](const ArraySpec& array) { return std::get<2>(array) != 0; }),
              shortest_tile, longest_tile);
  // A small sample is added up in the same order alone as in a batch.
  tile_holds_groups = split < kept || (tiles == 1 && elements < kMinTile);

  std::vector<bool> used(array_specs.size());
  for (const auto& [form, factor, source] : terms) {
    if (factor >= 0) used.at(factor) = true;
    if (source >= 0) used.at(source) = true;
  }
  arrays.clear();
  int64_t bytes = 0;
  for (const auto& [dtype, strides, seed_stride] : array_specs) {
    const int index = arrays.size();
    Array& array = arrays.emplace_back(Array{static_cast<Dtype>(dtype), strides, seed_stride});
    if (strides.empty()) {
      array.access = Access::kSummed;
      array.strides.resize(rank);
      has_sums = true;
    } else if (used[index] || index >= operand_count) {
      choose_access(array);
      for (int axis = 0; axis < rank; ++axis) array.span += (sizes[axis] - 1) * strides[axis];
      draws_noise |= array.dtype == Dtype::kNoise;
      bytes += std::min(array.span, elements) * element_size(array.dtype);
    }
  }
  outgrows_cache = bytes > kCachedBytes;
  linear_run = find_linear_run();
}

int Pass::find_linear_run() {
  const bool is_loss = formula == Formula::kSquared;
  const Dtype dtype = linear_dtype = arrays[is_loss ? 0 : operand_count].dtype;
  const Dtype arithmetic = wide ? Dtype::kFloat64 : Dtype::kFloat32;
  const bool is_half = dtype == Dtype::kBfloat16 || dtype == Dtype::kFloat16;
  if (!(is_loss || formula == Formula::kCombine) || !(dtype == arithmetic || (is_half && !wide)))
    return 0;
  int run = kWholeTile, repeats = kWholeTile, sources[kMaxForms] = {};
  const auto is_coefficient = [&](int index) {
    if (index < 0 || arrays[index].access == Access::kUniform) return true;
    repeats = std::min(repeats, arrays[index].run);
    return arrays[index].access == Access::kRepeats;
  };
  for (const auto& [form, factor, source] : terms) {
    if (!is_coefficient(factor)) return 0;
    if (is_loss && form != 0) {
      if (!is_coefficient(source)) return 0;
    } else if (source < 0 || arrays[source].access == Access::kUniform) {
      if (factor >= 0 && arrays[factor].access != Access::kUniform) return 0;
    } else {
      const Array& array = arrays[source];
      const bool has_runs =
          array.access == Access::kRuns && array.pitch && (run == kWholeTile || run == array.run);
      const bool is_drawn = array.dtype == Dtype::kNoise && dtype == arithmetic;
      const bool is_read = array.dtype == dtype && (has_runs || array.access == Access::kDense);
      if (!(is_drawn || is_read)) return 0;
      run = has_runs ? array.run : run;
      ++sources[form];
    }
  }
  if (repeats < (run == kWholeTile ? kShortestRepeat : run)) return 0;
  if (run == kWholeTile) run = repeats;
  for (size_t k = 0; k < results.size(); ++k) {
    const Array& output = arrays[operand_count + k];
    const int count = sources[is_loss ? 0 : results[k]];
    // A loss may have its sum, and then its gradient.
    const bool is_sum = is_loss && results[k] == 0;
    const bool fits = is_sum ? k == 0 && output.access == Access::kSummed && !tile_holds_groups
                             : output.access == Access::kDense && output.dtype == dtype &&
                                   (!is_loss || k + 1 == results.size());
    if (!fits || count < 1 || count > kMostLinearTerms) return 0;
  }
  return run;
}

void Pass::choose_tile(int outer_axes, int shortest, int longest) {
  inner = 1;
  split = sizes.size() - 1;
  while (split > outer_axes && inner * sizes[split] < shortest) inner *= sizes[split--];
  const int most = longest / inner;
  const int whole_blocks = kWidestBlock / std::gcd(inner, kWidestBlock);
  chunk = std::min<int64_t>(sizes[split], most < whole_blocks ? most : most - most % whole_blocks);
  chunks = ceil_div(sizes[split], chunk);
  tiles = product(sizes, 0, split) * chunks;
}

// The offset of each position of a tile's axes up to `last_axis`, in the tile's order.
std::vector<int64_t> Pass::tile_offsets(const Array& array, int last_axis) const {
  std::vector<int64_t> offsets{0};
  for (int axis = last_axis; axis >= split; --axis) {
    const size_t later = offsets.size();
    offsets.resize(later * (axis == split ? chunk : sizes[axis]));
    for (size_t i = later; i < offsets.size(); ++i) {
      offsets[i] = offsets[i - later] + array.strides[axis];
    }
  }
  return offsets;
}

void Pass::choose_access(Array& array) const {
  const int last_axis = sizes.size() - 1;
  const int64_t step = sizes.back() == 1 ? 1 : array.strides.back();
  int axis = last_axis;
  int64_t run = 1;
  while (axis >= split && (sizes[axis] == 1 || array.strides[axis] == run * step)) {
    run *= sizes[axis--];
  }
  const bool one_run = axis < split;
  const bool noise = array.dtype == Dtype::kNoise;

  if (one_run && step == 1) {
    array.access = Access::kDense;
  } else if (noise) {
    array.access = Access::kScattered;
    array.counter_maps = map_counters(tile_offsets(array, last_axis));
  } else if (one_run && step == 0) {
    array.access = Access::kUniform;
  } else if (step == 0 || (step == 1 && run >= kShortestRun)) {
    array.access = step == 0 ? Access::kRepeats : Access::kRuns;
    array.run = run;
    array.starts = tile_offsets(array, axis);
    array.pitch = array.starts.size() > 1 ? array.starts[1] : run;
    for (size_t k = 0; k < array.starts.size(); ++k) {
      if (array.starts[k] != int64_t(k) * array.pitch) array.pitch = 0;
    }
  } else {
    array.access = Access::kScattered;
    array.starts = tile_offsets(array, last_axis);
  }
}

}  // namespace fm
