// The loop driver of every fused pass: threads, tiles and sums.
#include <omp.h>

#include <memory>

#include "elementwise/formulas.h"
#include "elementwise/linear.h"
#include "elementwise/prelude.h"
#include "elementwise/staging.h"
#include "instruction_sets.h"
#include "runtime/fresh_pages.h"

namespace fm {
namespace {

// Whole draws and whole vectors may pass a tile's end. The odd number of cache lines also keeps
// the buffers out of each other's cache sets.
constexpr int kBufferSize = kMaxTile + 144;
constexpr int kSpareBuffers = 4;

template <class T>
alignas(64) T zeros[kMaxTile];

template <class T, class Formula>
__attribute__((noinline)) void apply_formula(const Pass& pass, const Tile<T>& tile, int count,
                                             bool may_repeat) {
  const typename Formula::template Notes<T> notes(tile);
  const int* results = pass.results.data();
  const int outputs = pass.results.size();
  int first = 0;
  // A last whole block that overlaps its neighbour is cheaper than a partial one.
  const int last = count - kBlockSize<T>, end = may_repeat && last > 0 ? count : last + 1;
  for (; first < end; first += kBlockSize<T>) {
    const int start = std::min(first, last);
    Formula::apply(
        Cursor<T, true>{pass, tile, results, outputs, start, kBlockSize<T>, first - start}, notes);
  }
  if (first < count)
    Formula::apply(Cursor<T, false>{pass, tile, results, outputs, first, count - first, 0}, notes);
}

void write_sum(const Pass& pass, const Arguments& arguments, int index, int64_t group, double sum) {
  with_type(pass.arrays[index].dtype, arguments.data[index],
            [&](auto* to) FM_LAMBDA { write(to + group, sum / arguments.divisor); });
}

// One thread's share of a pass.
template <class T>
class Worker {
 public:
  Worker(const Pass& pass, const Arguments& arguments, const bool* bypassing, double* tile_sums)
      : pass_(pass),
        arguments_(arguments),
        bypassing_(bypassing),
        tile_sums_(tile_sums),
        arrays_(pass.arrays.size()) {
    struct alignas(64) Buffers {
      T values[(kSpareBuffers + kMaxArrays) * kBufferSize];
    };
    static thread_local const std::unique_ptr<Buffers> buffers(new Buffers);
    spare_ = buffers->values;
  }

  void run(int64_t tile, int64_t end) {
    for (locate(tile); tile < end;) {
      const int64_t steps = pass_.sizes[pass_.split] - start_;
      const int tiles =
          pass_.joined_tiles == 1
              ? 1
              : std::min<int64_t>({end - tile, pass_.joined_tiles, (steps - 1) / pass_.chunk + 1});
      count_ = std::min(int64_t{pass_.chunk} * tiles, steps) * pass_.inner;
      const int run = pass_.linear_run == kWholeTile ? count_ : pass_.linear_run;
      if (run) {
        open_streams(run);
        bind_terms();
        apply_linear(tile, run);
      } else {
        open_streams(0);
        bind_terms();
        with_formula(pass_.formula, [&](auto formula) FM_LAMBDA {
          apply_formula<T, decltype(formula)>(pass_, tile_, count_,
                                              arguments_.fresh_outputs == pass_.results.size());
        });
        flush_outputs(tile);
      }
      if ((tile += tiles) < end) advance(tile, tiles);
    }
  }

 private:
  T* buffer(int index) const { return spare_ + (kSpareBuffers + index) * kBufferSize; }
  static Stream staged(T* values) { return {reinterpret_cast<char*>(values), kDtypeOf<T>}; }
  bool direct(int index) const {
    const Array& array = pass_.arrays[index];
    const bool is_float_input = index < pass_.operand_count && array.dtype == Dtype::kFloat32;
    return array.access == Access::kDense && array.dtype != Dtype::kNoise &&
           (is_float_input || streams_directly<T>(array.dtype));
  }
  char* address(int index) const {
    return arguments_.data[index] + offsets_[index] * element_size(pass_.arrays[index].dtype);
  }

  void locate(int64_t tile) {
    const int split = pass_.split;
    int64_t row = tile / pass_.chunks;
    start_ = tile % pass_.chunks * pass_.chunk;
    first_element_ = (row * pass_.sizes[split] + start_) * pass_.inner;
    rows_left_ = split ? pass_.sizes[split - 1] - row % pass_.sizes[split - 1] : 1;
    for (int k = 0; k < arrays_; ++k) offsets_[k] = start_ * pass_.arrays[k].strides[split];
    for (int axis = split - 1; axis >= 0; row /= pass_.sizes[axis--]) {
      const int64_t position = row % pass_.sizes[axis];
      sample_ = position;
      for (int k = 0; k < arrays_; ++k) offsets_[k] += position * pass_.arrays[k].strides[axis];
    }
  }

  // `locate` for the tile that is `tiles` further on, mostly without its divisions.
  void advance(int64_t tile, int tiles) {
    const int split = pass_.split;
    int64_t steps = int64_t{pass_.chunk} * tiles;
    const bool ends_row = start_ + steps >= pass_.sizes[split];
    if (ends_row && --rows_left_ == 0) return locate(tile);
    if (ends_row) steps = -start_;
    for (int k = 0; k < arrays_; ++k) {
      const int64_t* strides = &pass_.arrays[k].strides[split];
      offsets_[k] += steps * strides[0] + (ends_row ? strides[-1] : 0);
    }
    start_ += steps;
    first_element_ += count_;
    sample_ += ends_row && split == 1;
  }

  // For linear.h if there is a `run`.
  void open_streams(int run) {
    prefetcher_.clear();
    for (int k = 0; k < arrays_; ++k) {
      const Array& array = pass_.arrays[k];
      const bool output = k >= pass_.operand_count;
      Stream& stream = output ? tile_.outputs[k - pass_.operand_count] : streams_[k];
      if (array.access == Access::kUnused || array.dtype == Dtype::kNoise) continue;
      if (direct(k)) {
        // The last block may start early, so the tile's end must be aligned as well as its start.
        const bool aligned = reinterpret_cast<uintptr_t>(address(k)) % kVectorBytes == 0 &&
                             count_ % kLanes<uint16_t> == 0;
        const bool past_cache = aligned && bypassing_[k];
        stream = {address(k), array.dtype, past_cache ? Writing::kPastCache : Writing::kPlain};
        if (!past_cache && pass_.draws_noise) prefetcher_.add(stream);
      } else if (run && array.access == Access::kRuns) {
        stream = {address(k), array.dtype};
      } else if (run && array.access == Access::kRepeats) {
        stream = staged(buffer(k));
        gather_for_runs(array, address(k), count_, run, buffer(k));
      } else if (array.access == Access::kUniform) {
        stream.data = nullptr;
        uniforms_[k] = with_type(array.dtype, address(k),
                                 [](const auto* from) FM_LAMBDA { return T(read(from)); });
      } else {
        stream = staged(buffer(k));
        if (!output) gather(array, address(k), array.span - offsets_[k], count_, buffer(k));
        if (array.access == Access::kSummed && !pass_.tile_holds_groups && !pass_.has_wide_sums()) {
          stream.writing = Writing::kFolded;
        }
      }
    }
    for (int k = 0; pass_.draws_noise && k < pass_.operand_count; ++k) {
      const Array& array = pass_.arrays[k];
      if (array.access == Access::kUnused || array.dtype != Dtype::kNoise) continue;
      const uint64_t first = uint64_t(arguments_.first_index[k]) + offsets_[k];
      const auto seed = load<uint64_t>(arguments_.data[k] + 8 * sample_ * array.seed_stride);
      streams_[k] = staged(draw_tile(array, seed, first, count_, buffer(k), spare_, prefetcher_));
    }
  }

  void bind_terms() {
    for (TileForm<T>& form : tile_.forms) form = {1, nullptr, nullptr, nullptr};
    TileTerm<T>* next = tile_.terms;
    const double* scalars = arguments_.scalars;
    for (const auto& [index, factor, source] : pass_.terms) {
      TileForm<T>& form = tile_.forms[index];
      if (!form.begin) form = {0, next, next, next};
      TileTerm<T> term{{}, {}, T(scalars[0]), T(scalars[1]), 1};
      scalars += 2;
      if (factor >= 0) {
        term.factor = streams_[factor];
        if (!term.factor.data) term.offset += term.slope * uniforms_[factor];
      }
      if (source >= 0) {
        term.source = streams_[source];
        if (!term.source.data) term.gain = uniforms_[source];
      }
      if (term.factor.data || term.source.data) {
        *next++ = term;
        // Terms keep their order whichever factors vary in a tile, so that a sample rounds alike in
        // any batch. Those ahead of a varying one read a factor of zero.
        for (; term.factor.data && form.plain != next; ++form.plain) {
          if (!form.plain->factor.data) form.plain->factor = staged(zeros<T>);
        }
        form.end = next;
      } else {
        form.constant += term.offset * term.gain;
      }
    }
  }

  LinearForm<T> linear_form(int index, int run, size_t output) const {
    const TileForm<T>& bound = tile_.forms[index];
    LinearForm<T> form;
    form.terms = 0, form.count = count_, form.run = run, form.constant = bound.constant;
    form.bound = bound.begin, form.has_factors = bound.plain != bound.begin;
    form.may_overrun = output < arguments_.fresh_outputs;
    for (const Term& term : pass_.terms) {
      if (term.form != index || term.source < 0 || !streams_[term.source].data) continue;
      const Array& array = pass_.arrays[term.source];
      form.pitches[form.terms++] = array.access == Access::kRuns ? array.pitch : run;
      form.may_overrun &= form.pitches[form.terms - 1] >= run;
    }
    return form;
  }

  void apply_linear(int64_t tile, int run) {
    const int outputs = pass_.results.size();
    if (pass_.formula == Formula::kCombine) {
      for (int k = 0; k < outputs; ++k) {
        const Stream& output = tile_.outputs[k];
        const bool past_cache = output.writing == Writing::kPastCache && run % (2 * kLanes<T>) == 0;
        write_linear(linear_form(pass_.results[k], run, k), output, past_cache);
      }
      return;
    }
    using Squares = Loss<Squared>;
    const bool has_value = pass_.results[0] == Squares::kValue;
    char* gradient = outputs > has_value ? tile_.outputs[outputs - 1].data : nullptr;
    const int runs = run == count_ ? 1 : count_ / run;
    const RunGains<T> gains{spare_, spare_ + kBufferSize, spare_ + 2 * kBufferSize};
    const auto product = [&](std::initializer_list<int> forms, T* to) {
      for (int i = 0; i < runs; i += kLanes<T>) store(to + i, splat<Vec<T>>(1));
      for (int form : forms) multiply_by_runs(tile_.forms[form], runs, to);
    };
    product({Squares::kWeight, Squares::kScale, Squares::kMask}, gains.of_value);
    product({Squares::kWeight, Squares::kScale, Squares::kMask, Squares::kDerivative},
            gains.of_gradient);
    product({Squares::kMask}, gains.mask);
    const double sum = add_squares(linear_form(Squares::kResidual, run, outputs - 1),
                                   pass_.linear_dtype, gradient, gains);
    if (has_value) tile_sums_[tile] = sum;
  }

  void flush_outputs(int64_t tile) {
    for (int k = pass_.operand_count; k < arrays_; ++k) {
      const Array& array = pass_.arrays[k];
      if (array.access != Access::kSummed) {
        if (!direct(k)) scatter(array, address(k), count_, buffer(k));
      } else if (pass_.tile_holds_groups) {
        const int size = pass_.group_size;
        int64_t group = first_element_ / size;
        for (int i = 0; i < count_; i += size) {
          write_sum(
              pass_, arguments_, k, group++,
              pass_.has_wide_sums() ? wide_sum(buffer(k) + i, size) : sum(buffer(k) + i, size));
        }
      } else {
        const int folded = (count_ + kBlockSize<T> - 1) / kBlockSize<T> * kLanes<T>;
        tile_sums_[(k - pass_.operand_count) * pass_.tiles + tile] =
            pass_.has_wide_sums() ? wide_sum(buffer(k), count_) : sum(buffer(k), folded);
      }
    }
  }

  const Pass& pass_;
  const Arguments& arguments_;
  const bool* bypassing_;
  double* tile_sums_;
  const int arrays_;
  T* spare_;

  int count_;
  int64_t first_element_;
  int64_t start_, rows_left_;  // along `split`, and along the axis before it
  Prefetcher prefetcher_;
  int64_t sample_ = 0;  // the position along the first axis, if that lies outside the tile
  int64_t offsets_[kMaxArrays];
  Stream streams_[kMaxArrays];
  T uniforms_[kMaxArrays];
  Tile<T> tile_;
};

double pairwise_sum(const double* values, int64_t count) {
  if (count > 32) {
    return pairwise_sum(values, count / 2) + pairwise_sum(values + count / 2, count - count / 2);
  }
  double total = 0;
  for (int i = 0; i < count; ++i) total += values[i];
  return total;
}

// Tiles are added in an order that the pass alone fixes, so threads cannot change a sum.
void finish_sums(const Pass& pass, const Arguments& arguments, const double* tile_sums) {
  const int64_t groups = pass.elements / pass.group_size, per_group = pass.tiles / groups;
  for (size_t k = pass.operand_count; k < pass.arrays.size(); ++k, tile_sums += pass.tiles) {
    if (pass.arrays[k].access != Access::kSummed) continue;
    for (int64_t group = 0; group < groups; ++group) {
      write_sum(pass, arguments, k, group, pairwise_sum(tile_sums + group * per_group, per_group));
    }
  }
}

template <class T>
void run_tiles(const Pass& pass, const Arguments& arguments, double* tile_sums) {
  int64_t unmapped_bytes[kMaxArrays] = {};
  bool bypassing[kMaxArrays] = {};
  for (size_t k = pass.operand_count; k < pass.operand_count + arguments.fresh_outputs; ++k) {
    const int64_t bytes = pass.elements * element_size(pass.arrays[k].dtype);
    if (pass.arrays[k].access == Access::kSummed) continue;
    // The system clears new pages through the cache, so those are better written there.
    if (advise_fresh_pages(arguments.data[k], bytes)) {
      unmapped_bytes[k] = bytes;
    } else {
      bypassing[k] = pass.outgrows_cache;
    }
  }
  const auto run_share = [&](int thread, int threads) {
    for (size_t k = pass.operand_count; k < pass.arrays.size(); ++k) {
      if (unmapped_bytes[k]) map_small_pages(arguments.data[k], unmapped_bytes[k], thread, threads);
    }
    Worker<T> worker(pass, arguments, bypassing, tile_sums);
    worker.run(pass.tiles * thread / threads, pass.tiles * (thread + 1) / threads);
    if (pass.outgrows_cache) finish_bypassing();
  };
  const int64_t useful = pass.work() / kElementsPerThread;
  if (arguments.threads < 2 || useful < 2) return run_share(0, 1);
  // Always torch's own team size: libgomp would otherwise end and restart pool threads.
#pragma omp parallel num_threads(arguments.threads)
  {
    const int threads = std::min<int64_t>(omp_get_num_threads(), useful);
    if (omp_get_thread_num() < threads) run_share(omp_get_thread_num(), threads);
  }
}

}  // namespace

void FM_ISA::run_prelude(const Prelude& prelude, char* const* buffers, const double* numbers,
                         int threads) {
  const int64_t chunks = (prelude.elements + kChunk - 1) / kChunk;
  if (threads < 2 || prelude.work() < 2 * kElementsPerThread) {
    return run_chunks(prelude, buffers, numbers, 0, chunks);
  }
#pragma omp parallel num_threads(threads)
  {
    const int thread = omp_get_thread_num(), team = omp_get_num_threads();
    run_chunks(prelude, buffers, numbers, chunks * thread / team, chunks * (thread + 1) / team);
  }
}

void FM_ISA::run_elementwise(const Pass& pass, const Arguments& arguments) {
  const bool sums_tiles = pass.has_sums && !pass.tile_holds_groups;
  const std::unique_ptr<double[]> tile_sums(
      sums_tiles ? new double[pass.results.size() * pass.tiles] : nullptr);
  (pass.wide ? run_tiles<double> : run_tiles<float>)(pass, arguments, tile_sums.get());
  if (sums_tiles) finish_sums(pass, arguments, tile_sums.get());
}

}  // namespace fm
