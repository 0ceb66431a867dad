// Evaluates linear forms on a block of a few vectors, in registers. Terms and dtypes are run-time
// data, and their branches cost little because each decides a whole block.
#pragma once

#include "kernels/storage.h"

namespace fm {
namespace {

constexpr int kBlockVectors = kVectorBytes == 64 ? 8 : 4;  // a quarter of the registers
template <class T>
constexpr int kBlockSize = kBlockVectors * kLanes<T>;

constexpr int kPrefetchBytes = 1024;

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
  using Value = T;
  const Plan& plan;
  const Tile<T>& tile;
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
      const Block<T> coefficient = map<T>(
          [&](auto f) FM_LAMBDA { return offset + term->slope * f; }, read_block(term->factor));
      const Block<T> source = term->source.data ? read_block(term->source) : filled(term->gain);
      sum = map<T>([](auto s, auto c, auto x) FM_LAMBDA { return s + c * x; }, sum, coefficient,
                   source);
    }
    return sum;
  }

  // Whether a form has the same value, `constant(index)`, all over the tile.
  FM_INLINE bool is_constant(int index) const {
    return tile.forms[index].begin == tile.forms[index].end;
  }
  FM_INLINE T constant(int index) const { return tile.forms[index].constant; }

  FM_INLINE void emit(int output, const Block<T>& block) const {
    with_stream<T>(tile.outputs[output], [&](auto* data) FM_LAMBDA {
      std::remove_pointer_t<decltype(data)> padded[kBlockSize<T>];
      auto* to = Whole ? data + first : padded;
      if (Whole) prefetch(to);
#pragma GCC unroll 8
      for (int k = 0; k < kBlockVectors; ++k) write_vector(to + k * kLanes<T>, block.vectors[k]);
      if (!Whole) std::memcpy(data + first, padded, count * sizeof *data);
    });
  }

 private:
  // The branches between terms leave fewer loads in flight than a plain loop would have.
  template <class Stored>
  static FM_INLINE void prefetch(const Stored* block) {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(block) + kPrefetchBytes;
#pragma GCC unroll 16
    for (size_t byte = 0; byte < kBlockSize<T> * sizeof(Stored); byte += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte));
    }
  }

  FM_INLINE Block<T> read_block(Stream stream) const {
    if constexpr (!Whole) return read_partial_block(stream);
    Block<T> block;
    with_stream<T>(stream, [&](auto* data) FM_LAMBDA {
      prefetch(data + first);
      block = read_vectors(data + first);
    });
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
