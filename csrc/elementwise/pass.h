// How one fused pass walks memory. That depends on shapes, strides and dtypes but not on data,
// so it is worked out once and run many times, by any instruction set.
#pragma once

#include <array>
#include <cstdint>
#include <tuple>
#include <vector>

#include "runtime/arithmetic.h"

namespace fm {

// Both orders match fmkernels/_forms/program.py.
enum class Dtype { kFloat32, kBfloat16, kFloat16, kFloat64, kBool, kInt64, kNoise };
enum class Formula {
  kCombine,
  kSquared,
  kAbsolute,
  kHuber,
  kMoments,
  kScaledError,
  kTransition,
  kCarry
};

constexpr int kMaxArrays = 40;
constexpr int kMaxForms = 6;
constexpr int kMaxTerms = 48;
constexpr int kMostLinearTerms = 4;

// A tile is the unit of work: small enough for its staged operands to stay in L1.
constexpr int kMaxTile = 4096;
// Shorter rows share a tile.
constexpr int kMinTile = 512;
// Each new tile holds up the stream from memory, so a large pass that stages nothing has long ones.
constexpr int kLongTile = 32768;
constexpr int kWholeTile = 1 << 30;
// Less work than this per thread does not repay waking it. A drawn element counts fourfold.
constexpr int64_t kElementsPerThread = 16384;

constexpr int element_size(Dtype dtype) {
  constexpr int kSizes[] = {4, 2, 2, 8, 1, 8, 0};
  return kSizes[static_cast<int>(dtype)];
}

// Where the elements of a tile lie in one array.
enum class Access {
  kUnused,
  kUniform,    // one value for the whole tile
  kDense,      // consecutive
  kRepeats,    // each of `starts` gives `run` equal values
  kRuns,       // each of `starts` begins `run` consecutive values
  kScattered,  // `starts` lists every element
  kSummed,     // an output that is added up
};

constexpr int kMostCountersPerDraw = 32;  // on any instruction set; maps are padded to whole draws

// The Philox counters that a scattered tile needs, relative to its first, and the place of each
// element among their outputs.
struct CounterMap {
  std::vector<uint64_t> counters;
  std::vector<int> places;
};

// An operand or an output. The strides of noise count logical indices.
struct Array {
  Dtype dtype;
  std::vector<int64_t> strides;
  int64_t seed_stride;  // along the first axis, for noise with a seed for each sample
  Access access = Access::kUnused;
  int64_t span = 1;  // elements from its first to its last
  int run = 1;
  int64_t pitch = 0;  // between the starts of runs, if they are equally spaced
  std::vector<int64_t> starts;
  std::vector<CounterMap> counter_maps;  // by the tile's first logical index, modulo four
};

// Adds (offset + slope * factor) * source to a form. Operand -1 is absent.
struct Term {
  int form, factor, source;
};

struct Pass {
  using ArraySpec = std::tuple<int, std::vector<int64_t>, int64_t>;

  // `arrays` lists the operands, then an output for each of `results`. An output without strides
  // is summed over all but the first `kept` of `sizes`.
  Pass(int formula, bool wide, std::vector<int64_t> sizes, int kept,
       const std::vector<ArraySpec>& arrays, const std::vector<std::array<int, 3>>& terms,
       std::vector<int> results);

  int64_t work() const { return elements * (draws_noise ? 4 : 1); }
  // Added in double, a float sum has the same bits in any layout and any batch.
  bool has_wide_sums() const { return formula == Formula::kTransition; }

  Formula formula;
  bool wide;  // arithmetic in double
  std::vector<int64_t> sizes;
  std::vector<Array> arrays;
  std::vector<Term> terms;  // ordered by form
  std::vector<int> results;
  int operand_count;
  bool draws_noise = false;
  bool has_sums = false;
  bool outgrows_cache;  // so that an output would be evicted before anything could read it

  // A tile is `chunk` steps along axis `split`, with all `inner` elements of the later axes.
  int split;
  int chunk;
  int inner = 1;
  int64_t chunks;  // along `split`
  int64_t tiles;
  int64_t elements;
  int64_t group_size;  // elements in each sum
  bool tile_holds_groups;
  // If linear.h can take the pass: the elements over which its sources are consecutive and all else
  // is constant, or kWholeTile.
  int linear_run = 0;
  Dtype linear_dtype;
  int joined_tiles = 1;  // that linear.h takes at once

 private:
  void lay_out(const std::vector<ArraySpec>& specs, int kept, int shortest_tile, int longest_tile);
  void choose_tile(int outer_axes, int shortest, int longest);
  void choose_access(Array& array) const;
  int find_linear_run();
  std::vector<int64_t> tile_offsets(const Array& array, int last_axis) const;
};

// Computes coefficients from small operands, in double, ahead of the pass that reads them.
// Its values are the loaded operands, then the call's numbers, then the instructions' results.
struct Prelude {
  struct Port {
    int buffer;  // its place among the call's operands, outputs and scratch buffers
    Dtype dtype;
    std::vector<int64_t> strides;
    int value;  // that it stores
  };
  std::vector<int64_t> sizes;
  int64_t elements;
  std::vector<Port> loads, stores;
  int numbers;
  std::vector<Instruction> instructions;

  int64_t work() const { return elements * (1 + instructions.size()); }
};

// What changes from one run of a pass to the next.
struct Arguments {
  char* data[kMaxArrays];           // for noise, the address of its seed
  int64_t first_index[kMaxArrays];  // of noise
  double scalars[2 * kMaxTerms];    // offset and slope of each term
  double divisor;                   // of sums
  size_t fresh_outputs;  // the first so many are dense and new; others may overwrite an operand
  int threads;
};

}  // namespace fm
