// Evaluates linear forms on a block of a few vectors, in registers. Terms and dtypes are run-time
// data, and their branches cost little because each decides a whole block.
#pragma once

#include "elementwise/storage.h"

namespace fm {
namespace {

// Plain SSE2 is rare, and smaller blocks compile in half the time.
constexpr int kBlockVectors = kVectorBytes == 64 || kVectorBytes * kVectorRegisters == 256 ? 4 : 8;
template <class T>
constexpr int kBlockSize = kBlockVectors * kLanes<T>;

template <class T>
struct Block {
  Vec<T> vectors[kBlockVectors];
};

template <class Action>
FM_INLINE void each_vector(Action action) {
  unrolled<kBlockVectors>(action);
}

// The block whose k-th vector is `function` of the k-th vectors of `blocks`.
template <class T, class Function, class... Blocks>
FM_INLINE Block<T> map(Function function, const Blocks&... blocks) {
  Block<T> result;
  each_vector([&](int k) FM_LAMBDA { result.vectors[k] = function(blocks.vectors[k]...); });
  return result;
}

template <class T>
FM_INLINE Block<T> filled(T value) {
  return map<T>([value]() FM_LAMBDA { return splat<Vec<T>>(value); });
}

// A term within one tile, where an operand that does not vary has become a number.
template <class T>
struct TileTerm {
  Stream factor;  // null when folded into `offset`
  Stream source;  // null when its value is `gain`
  T offset, slope, gain;
};

template <class T>
struct TileForm {
  T constant;
  TileTerm<T>*begin, *plain, *end;  // terms from `plain` on have no factor
};

template <class T>
struct Tile {
  TileTerm<T> terms[kMaxTerms];
  TileForm<T> forms[kMaxForms];
  Stream outputs[kMaxArrays];
};

// What a formula sees: the forms at one block of a tile, and a place for its results.
// Each branch on a dtype goes vector by vector, since two blocks would fill the registers.
template <class T, bool Whole>
struct Cursor {
  const Pass& pass;
  const Tile<T>& tile;
  const int* results;  // and their number, copied from `pass` so that they stay in registers
  int outputs;
  int first;
  int count;     // below kBlockSize unless Whole
  int repeated;  // leading elements that the previous block also had

  FM_INLINE Block<T> form(int index) const {
    const TileForm<T>& form = tile.forms[index];
    Block<T> sum = filled(form.constant);
    const TileTerm<T>* term = form.begin;
    for (; __builtin_expect(term != form.plain, false); ++term) {
      const T offset = term->offset, slope = term->slope;
      T widened[kBlockSize<T>];
      const T* factors = widened;
      if (Whole && term->factor.dtype == kDtypeOf<T>) {
        factors = opaque(reinterpret_cast<const T*>(term->factor.data) + first);
      } else {
        read(term->factor, [&](int k, Vec<T> x) FM_LAMBDA { store(widened + k * kLanes<T>, x); });
      }
      const auto add = [&](int k, auto x) FM_LAMBDA {
        sum.vectors[k] += (offset + slope * load<Vec<T>>(factors + k * kLanes<T>)) * x;
      };
      if (term->source.data) {
        read(term->source, add);
      } else {
        each_vector([&](int k) FM_LAMBDA { add(k, term->gain); });
      }
    }
    for (; __builtin_expect(term != form.end, true); ++term) {
      const T offset = term->offset;
      read(term->source, [&](int k, Vec<T> x) FM_LAMBDA { sum.vectors[k] += offset * x; });
    }
    return sum;
  }

  // Gives `map(function, block, others...)` to an output.
  template <class Function, class... Blocks>
  FM_INLINE void emit(int output, Function function, const Block<T>& block,
                      const Blocks&... others) const {
    const auto vector = [&](int k) FM_LAMBDA {
      return function(opaque(block.vectors[k]), others.vectors[k]...);
    };
    const Stream& stream = tile.outputs[output];
    if (stream.writing == Writing::kFolded) return fold(reinterpret_cast<T*>(stream.data), vector);
    with_stream<T>(stream, [&](auto* data) FM_LAMBDA {
      std::remove_pointer_t<decltype(data)> padded[kBlockSize<T>];
      auto* to = Whole ? opaque(data + first) : padded;
      if (Whole && stream.writing == Writing::kPastCache) return write_vectors<true>(to, vector);
      write_vectors<false>(to, vector);
      if (!Whole) std::memcpy(data + first, padded, count * sizeof *data);
    });
  }

  FM_INLINE void emit(int output, const Block<T>& block) const {
    emit(output, [](Vec<T> value) FM_LAMBDA { return value; }, block);
  }

 private:
  template <bool BypassCache, class Stored, class Vector>
  static FM_INLINE void write_vectors(Stored* to, Vector vector) {
    each_vector([&](int k) FM_LAMBDA {
      if (k % 2) write_vector_pair<BypassCache>(to + (k - 1) * kLanes<T>, vector(k - 1), vector(k));
    });
  }

  // Adds the block's new elements into one vector, and stores that in the block's own place.
  template <class Vector>
  FM_INLINE void fold(T* folds, Vector vector) const {
    Vec<T> sums[2] = {};
    if (Whole && __builtin_expect(!repeated, true)) {
      each_vector([&](int k) FM_LAMBDA { sums[k % 2] += vector(k); });
    } else {
      each_vector([&](int k) FM_LAMBDA {
        const Vec<T> place = iota<Vec<T>>() + T(k * kLanes<T>);
        sums[k % 2] += (place >= T(repeated)) & (place < T(count)) ? vector(k) : Vec<T>{};
      });
    }
    store(folds + unsigned(first + repeated) / kBlockVectors, sums[0] + sums[1]);
  }

  // Calls `action(k, vector)` for each vector of the block.
  template <class Action>
  FM_INLINE void read(const Stream& stream, Action action) const {
    if constexpr (Whole) {
      with_input<T>(stream, [&](auto* data) FM_LAMBDA {
        const auto* from = opaque(data + first);
        // One instruction reads every term, so the processor's own prefetcher sees no pattern.
        const uintptr_t ahead = reinterpret_cast<uintptr_t>(from) + kPrefetchBytes;
        for (size_t byte = 0; byte < kBlockSize<T> * sizeof *from; byte += 64) {
          __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte));
        }
        each_vector([&](int k) FM_LAMBDA { action(k, read_vector<T>(from + k * kLanes<T>)); });
      });
    } else {
      const Block<T> block = read_partial_block(stream);
      each_vector([&](int k) FM_LAMBDA { action(k, block.vectors[k]); });
    }
  }

  __attribute__((noinline)) Block<T> read_partial_block(Stream stream) const {
    Block<T> block;
    with_input<T>(stream, [&](auto* data) FM_LAMBDA {
      std::remove_pointer_t<decltype(data)> padded[kBlockSize<T>] = {};
      std::memcpy(padded, data + first, count * sizeof *data);
      each_vector([&](int k)
                      FM_LAMBDA { block.vectors[k] = read_vector<T>(padded + k * kLanes<T>); });
    });
    return block;
  }
};

}  // namespace
}  // namespace fm
