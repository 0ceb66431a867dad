// Tosses a coin for each token: it goes to the source, is marked for a draw, or stays.
// fmkernels/_kernels/mixture/reference.py is the specification.
#include "instruction_sets.h"
#include "rows/walk.h"
#include "simd/philox.h"

namespace fm {
namespace {

enum Array { kTokens, kSeed, kToSource, kToData, kSource, kMask, kMoved, kUniform };
enum Source { kMasked, kUniformSource, kGiven };
constexpr uint64_t kTokenStream = 1;

// A token's 128 bits as two numbers in [0, 1), for kCountersPerDraw tokens from `first` on.
FM_INLINE void draw_uniforms(uint64_t seed, uint64_t first, uint64_t step, double* coins,
                             double* uniforms) {
  PhiloxState states[kChains];
  for (int chain = 0; chain < kChains; ++chain) {
    const Longs counter = iota<Longs>() + (first + chain * kLanes<uint64_t>);
    states[chain] = {
        {counter, high_words(counter), splat<Longs>(step), splat<Longs>(kTokenStream)}};
  }
  philox(states, seed);
  const auto uniform = [](Longs high, Longs low) FM_LAMBDA {
    const auto bits = (Vec<int64_t>)((high << 32 | (low & 0xFFFFFFFF)) >> 11);
    return __builtin_convertvector(bits, Vec<double>) * 0x1p-53;
  };
  for (int chain = 0; chain < kChains; ++chain) {
    const Longs* word = states[chain].word;
    store(coins + chain * kLanes<double>, uniform(word[0], word[1]));
    store(uniforms + chain * kLanes<double>, uniform(word[2], word[3]));
  }
}

std::string move_tokens(const RowProblem& problem, const RowArguments& arguments, RowCursor& at,
                        int64_t count) {
  const Source source = Source(problem.options[0]);
  const int64_t per_seed = problem.options[1];
  // The mask token, or the size of the vocabulary.
  const int64_t setting = arguments.numbers[0], step = arguments.numbers[1];
  // Later steps hold the model's own draws, and its vocabulary may be the larger.
  const int64_t limit = source == kUniformSource && step == 0 ? setting : INT64_MAX;
  while (count > 0) {
    const int64_t first = at.row() % per_seed;
    const int length = std::min<int64_t>({kCountersPerDraw, count, per_seed - first});
    double coins[kCountersPerDraw], uniforms[kCountersPerDraw];
    draw_uniforms(at.at<uint64_t>(kSeed), first, step, coins, uniforms);
    for (int i = 0; i < length; ++i, at.next()) {
      const int64_t token = at.at<int64_t>(kTokens);
      const bool selected = at.selects(kMask);
      if (selected && (token < 0 || token >= limit)) {
        return token_fault(at.has(kUniform) ? "x0" : "x1", token, limit);
      }
      const double to_source = at.real(kToSource);
      const bool returns = selected & (coins[i] < to_source);
      const int64_t origin = source == kMasked  ? setting
                             : source == kGiven ? at.at<int64_t>(kSource)
                                                : int64_t(uniforms[i] * setting);
      at.at<int64_t>(kMoved) = token ^ ((token ^ origin) & -int64_t{returns});
      if (!at.has(kUniform)) continue;
      const bool is_free = source != kMasked || token == setting;
      const bool jumps = selected & !returns & is_free & (coins[i] < to_source + at.real(kToData));
      at.at<double>(kUniform) = jumps ? uniforms[i] : -1;
    }
    count -= length;
  }
  return {};
}

}  // namespace

std::string FM_ISA::run_mixture(const RowProblem& problem, const RowArguments& arguments) {
  return for_runs_of_rows(problem, arguments, 8, [&](RowCursor& at, int64_t count) {
    return move_tokens(problem, arguments, at, count);
  });
}

}  // namespace fm
