// Evaluates linear forms on a block of a few vectors, in registers. Terms and dtypes are run-time
// data, and their branches cost little because each decides a whole block.
#pragma once

#include "kernels/storage.h"

namespace fm {
namespace {

constexpr int kBlockVectors = kVectorBytes == 64 ? 4 : 8;
template <class T>
constexpr int kBlockSize = kBlockVectors * kLanes<T>;

template <class T>
struct Block {
  Vec<T> vectors[kBlockVectors];
};

// The block whose k-th vector is `function` of the k-th vectors of `blocks`.
template <class T, class Function, class... Blocks>
FM_INLINE Block<T> map(Function function, const Blocks&... blocks) {
  Block<T> result;
#pragma GCC unroll 8
  for (int k = 0; k < kBlockVectors; ++k) result.vectors[k] = function(blocks.vectors[k]...);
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
  const TileTerm<T>*begin, *end;
};

template <class T>
struct Tile {
  TileTerm<T> terms[kMaxTerms];
  TileForm<T> forms[kMaxForms];
  Stream outputs[kMaxArrays];
};

// What a formula sees: the forms at one block of a tile, and a place for its results.
template <class T, bool Whole>
struct Cursor {
  const Plan& plan;
  const Tile<T>& tile;
  const int* results;  // and their number, copied from `plan` so that they stay in registers
  int outputs;
  int first;
  int count;  // below kBlockSize unless Whole

  FM_INLINE Block<T> form(int index) const {
    const TileForm<T>& form = tile.forms[index];
    Block<T> sum = filled(form.constant);
    for (const TileTerm<T>* term = form.begin; term != form.end; ++term) {
      const T offset = term->offset;
      if (__builtin_expect(!term->factor.data, true)) {
        sum = map<T>([&](auto s, auto x) FM_LAMBDA { return s + offset * x; }, sum,
                     read_block(term->source));
        continue;
      }
      const T slope = term->slope;
      const auto add = [&](auto s, auto f, auto x)
                           FM_LAMBDA { return s + (offset + slope * f) * x; };
      if (Whole && term->factor.dtype == kDtypeOf<T> && term->source.data) {
        // The usual case goes vector by vector, since three blocks do not fit in the registers.
        const T* factor = reinterpret_cast<const T*>(term->factor.data) + first;
        with_stream<T>(term->source, [&](auto* data) FM_LAMBDA {
#pragma GCC unroll 8
          for (int k = 0, at = 0; k < kBlockVectors; ++k, at += kLanes<T>) {
            sum.vectors[k] =
                add(sum.vectors[k], load<Vec<T>>(factor + at), read_vector<T>(data + first + at));
          }
        });
      } else {
        const Block<T> source = term->source.data ? read_block(term->source) : filled(term->gain);
        sum = map<T>(add, sum, read_block(term->factor), source);
      }
    }
    return sum;
  }

  FM_INLINE void emit(int output, const Block<T>& block) const {
    with_stream<T>(tile.outputs[output], [&](auto* data) FM_LAMBDA {
      std::remove_pointer_t<decltype(data)> padded[kBlockSize<T>];
      auto* to = Whole ? data + first : padded;
      if (Whole && tile.outputs[output].bypasses_cache) return write_vectors<true>(to, block);
      write_vectors<false>(to, block);
      if (!Whole) std::memcpy(data + first, padded, count * sizeof *data);
    });
  }

 private:
  template <bool BypassCache, class Stored>
  static FM_INLINE void write_vectors(Stored* to, const Block<T>& block) {
#pragma GCC unroll 8
    for (int k = 0; k < kBlockVectors; k += 2) {
      write_vector_pair<BypassCache>(to + k * kLanes<T>, block.vectors[k], block.vectors[k + 1]);
    }
  }

  FM_INLINE Block<T> read_block(Stream stream) const {
    if constexpr (!Whole) return read_partial_block(stream);
    Block<T> block;
    with_stream<T>(stream, [&](auto* data) FM_LAMBDA { block = read_vectors(data + first); });
    return block;
  }

  __attribute__((noinline)) Block<T> read_partial_block(Stream stream) const {
    Block<T> block;
    with_stream<T>(stream, [&](auto* data) FM_LAMBDA {
      std::remove_pointer_t<decltype(data)> padded[kBlockSize<T>] = {};
      std::memcpy(padded, data + first, count * sizeof *data);
      block = read_vectors(padded);
    });
    return block;
  }

  template <class Stored>
  static FM_INLINE Block<T> read_vectors(const Stored* from) {
    Block<T> block;
#pragma GCC unroll 8
    for (int k = 0; k < kBlockVectors; ++k) block.vectors[k] = read_vector<T>(from + k * kLanes<T>);
    return block;
  }
};

}  // namespace
}  // namespace fm
