// A thin vector type over the compiler's extensions. This is the only file that names intrinsics.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define FM_INLINE inline __attribute__((always_inline))
#define FM_LAMBDA __attribute__((always_inline))

namespace fm {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = 16;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * Lanes)));
};
template <class T, int Lanes = kLanes<T>>
using Vec = typename VectorOf<T, Lanes>::type;

using Floats = Vec<float>;
using Ints = Vec<int32_t>;
using Words = Vec<uint32_t>;
using Longs = Vec<uint64_t>;
using Shorts = Vec<uint16_t, kLanes<float>>;
using Bytes = Vec<uint8_t, kLanes<float>>;

template <class V>
using Lane = std::remove_cv_t<std::remove_reference_t<decltype(std::declval<V>()[0])>>;
template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(Lane<V>);

// Calls `action(k)` for k below Count. It is unrolled before the compiler decides what stays in
// memory, as a loop would not be.
template <class Action, int... K>
FM_INLINE void unrolled(Action action, std::integer_sequence<int, K...>) {
  (action(K), ...);
}

template <int Count, class Action>
FM_INLINE void unrolled(Action action) {
  unrolled(action, std::make_integer_sequence<int, Count>());
}

template <class V>
FM_INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
FM_INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// The first `lanes` of a vector, of which there is at least one. No other memory is touched.
template <class V>
FM_INLINE V load_lanes(const void* from, int lanes) {
#if defined(__AVX512F__)
  const __mmask16 mask = (1u << lanes) - 1;
  if constexpr (sizeof(Lane<V>) == 8) return (V)_mm512_maskz_loadu_pd(mask, from);
  if constexpr (sizeof(Lane<V>) == 4) return (V)_mm512_maskz_loadu_ps(mask, from);
  if constexpr (sizeof(Lane<V>) == 2) return (V)_mm256_maskz_loadu_epi16(mask, from);
#endif
  V value{};
  std::memcpy(&value, from, lanes * sizeof(Lane<V>));
  return value;
}

template <class V>
FM_INLINE void store_lanes(void* to, V value, int lanes) {
  if (lanes == kLanesOf<V>) return store(to, value);
#if defined(__AVX512F__)
  const __mmask16 mask = (1u << lanes) - 1;
  if constexpr (sizeof(Lane<V>) == 8) return _mm512_mask_storeu_pd(to, mask, (__m512d)value);
  if constexpr (sizeof(Lane<V>) == 4) return _mm512_mask_storeu_ps(to, mask, (__m512)value);
  if constexpr (sizeof(Lane<V>) == 2) return _mm256_mask_storeu_epi16(to, mask, (__m256i)value);
#endif
  std::memcpy(to, &value, lanes * sizeof(Lane<V>));
}

// The same value, from which the compiler can compute nothing ahead of this point. GCC would
// otherwise do the work of every dtype's branch before the choice among them, and spill it.
template <class V>
FM_INLINE V opaque(V value) {
  if constexpr (std::is_pointer_v<V>) {
    asm("" : "+r"(value));
  } else {
#if defined(__x86_64__)
    asm volatile("" : "+v"(value));
#elif defined(__aarch64__)
    asm volatile("" : "+w"(value));
#endif
  }
  return value;
}

// To an aligned address, without first reading its cache line. `finish_bypassing` must follow.
template <class V>
FM_INLINE void store_bypassing_cache(void* to, V value) {
#if defined(__AVX512F__)
  _mm512_stream_si512(static_cast<__m512i*>(to), (__m512i)value);
#elif defined(__AVX2__)
  _mm256_stream_si256(static_cast<__m256i*>(to), (__m256i)value);
#elif defined(__x86_64__)
  _mm_stream_si128(static_cast<__m128i*>(to), (__m128i)value);
#else
  store(to, value);
#endif
}

FM_INLINE void finish_bypassing() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

template <class V>
FM_INLINE V splat(Lane<V> value) {
  return value - V{};
}

template <class V>
FM_INLINE V iota() {
  V value{};
  for (int i = 0; i < kLanesOf<V>; ++i) value[i] = i;
  return value;
}

template <class V>
FM_INLINE V max(V a, V b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // With a constant, GCC would compare and blend.
  if constexpr (std::is_same_v<V, Floats>) return _mm256_max_ps(a, b);
#endif
  return a > b ? a : b;
}

template <class V>
FM_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

template <class V>
FM_INLINE V abs(V value) {
  using Bits = decltype(value < value);
  return (V)((Bits)value & ~(Bits)splat<V>(-0.0));
}

template <class V>
FM_INLINE V sqrt(V value) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Floats>) return _mm512_maskz_sqrt_ps(-1, value);
  if constexpr (std::is_same_v<V, Vec<double>>) return _mm512_maskz_sqrt_pd(-1, value);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Floats>) return _mm256_sqrt_ps(value);
  if constexpr (std::is_same_v<V, Vec<double>>) return _mm256_sqrt_pd(value);
#elif defined(__x86_64__)
  if constexpr (std::is_same_v<V, Floats>) return _mm_sqrt_ps(value);
#elif defined(__aarch64__)
  if constexpr (std::is_same_v<V, Floats>) return vsqrtq_f32(value);
#endif
  for (int i = 0; i < kLanesOf<V>; ++i) value[i] = __builtin_sqrt(value[i]);
  return value;
}

// Lane i of the result is lane `Pick::lane(i, lanes)` of a followed by b.
template <class Pick, class V, int... I>
FM_INLINE V shuffle(V a, V b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::lane(I, sizeof...(I))...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pick::lane(I, sizeof...(I))...});
#endif
}

template <class Pick, class V>
FM_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanesOf<V>>());
}

// a0 b0 a1 b1 ..., from the lower or the upper half of both.
template <int Half>
struct Interleave {
  static constexpr int lane(int i, int lanes) { return Half * lanes / 2 + i / 2 + i % 2 * lanes; }
};

// a0 b0 a2 b2 ...
struct EvenLanes {
  static constexpr int lane(int i, int lanes) { return i / 2 * 2 + i % 2 * lanes; }
};

// a1 a3 ... b1 b3 ... from a first lane of 1.
template <int First>
struct EveryOtherLane {
  static constexpr int lane(int i, int) { return 2 * i + First; }
};

// a1 a0 a3 a2 ... for a distance of 1.
template <int Distance>
struct Swap {
  static constexpr int lane(int i, int) { return i ^ Distance; }
};

// Every lane of the result joins all the lanes of `value`.
template <class V, class Join, int Distance = kLanesOf<V> / 2>
FM_INLINE V spread(V value, Join join) {
  value = join(value, shuffle<Swap<Distance>>(value, value));
  if constexpr (Distance > 1) return spread<V, Join, Distance / 2>(value, join);
  return value;
}

template <class V>
FM_INLINE V spread_min(V value) {
  return spread(value, [](V a, V b) FM_LAMBDA { return min(a, b); });
}

template <class V>
FM_INLINE V spread_max(V value) {
  return spread(value, [](V a, V b) FM_LAMBDA { return max(a, b); });
}

template <class V>
FM_INLINE V spread_sum(V value) {
  return spread(value, [](V a, V b) FM_LAMBDA { return a + b; });
}

template <class Flags>
FM_INLINE bool any_lane(Flags flags) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)flags, (__m512i)flags);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)flags);
#else
  const Longs words = (Longs)flags;
  return words[0] | words[1];
#endif
}

// The 64-bit product of each lane's low word and `factor`.
FM_INLINE Longs multiply_low_words(Longs a, uint32_t factor) {
#if defined(__AVX512F__)
  return (Longs)_mm512_maskz_mul_epu32(-1, (__m512i)a, _mm512_set1_epi64(factor));
#elif defined(__AVX2__)
  return (Longs)_mm256_mul_epu32((__m256i)a, _mm256_set1_epi64x(factor));
#elif defined(__x86_64__)
  return (Longs)_mm_mul_epu32((__m128i)a, _mm_set1_epi64x(factor));
#elif defined(__aarch64__)
  return (Longs)vmull_n_u32(vmovn_u64((uint64x2_t)a), factor);
#else
  return (a & 0xFFFFFFFF) * factor;
#endif
}

// GCC splits the generic widening and narrowing conversions into halves, hence the intrinsics.
FM_INLINE Words widen(Shorts value) {
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_cvtepu16_epi32(-1, (__m256i)value);
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32((__m128i)value);
#else
  return __builtin_convertvector(value, Words);
#endif
}

FM_INLINE Vec<double> load_as_doubles(const double* from) { return load<Vec<double>>(from); }
FM_INLINE Vec<double> load_as_doubles(const float* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtps_pd(-1, _mm256_loadu_ps(from));
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(_mm_loadu_ps(from));
#else
  return Vec<double>{from[0], from[1]};
#endif
}

FM_INLINE Words widen(Bytes value) {
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_cvtepu8_epi32(-1, (__m128i)value);
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)value));
#else
  return __builtin_convertvector(value, Words);
#endif
}

// Each lane must fit in 16 bits.
FM_INLINE Shorts narrow(Words value) {
#if defined(__AVX512F__)
  return (Shorts)_mm512_maskz_cvtepi32_epi16(-1, (__m512i)value);
#elif defined(__AVX2__)
  const __m256i words = (__m256i)value;
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128(words),
                                  _mm256_extracti128_si256(words, 1));
#else
  return __builtin_convertvector(value, Shorts);
#endif
}

FM_INLINE Floats from_bfloat16(Shorts bits) { return (Floats)(widen(bits) << 16); }

// The upper half of each word is the nearest bfloat16. NaN becomes all ones, which is NaN too.
FM_INLINE Words rounded_to_bfloat16(Floats value) {
  const Words bits = (Words)value;
  return (bits + 0x7FFF + (bits >> 16 & 1)) | (Words)(value != value);
}

FM_INLINE Shorts to_bfloat16(Floats value) { return narrow(rounded_to_bfloat16(value) >> 16); }

// Of results of arithmetic, whose NaNs are quiet, and so show in their upper halves.
FM_INLINE Vec<uint16_t> to_bfloat16(Floats first, Floats second) {
#if defined(__AVX512F__)
  using Halves = Vec<uint16_t>;
  const Halves upper = shuffle<EveryOtherLane<1>>((Halves)first, (Halves)second);
  const Halves lower = shuffle<EveryOtherLane<0>>((Halves)first, (Halves)second);
  const __mmask32 has_room = _mm512_test_epi16_mask((__m512i)~upper, _mm512_set1_epi16(0x7FFF));
  const __mmask32 up = _mm512_mask_cmpgt_epu16_mask(has_room, (__m512i)(lower | (upper & 1)),
                                                    _mm512_set1_epi16(-0x8000));
  return (Halves)_mm512_mask_add_epi16((__m512i)upper, up, (__m512i)upper, _mm512_set1_epi16(1));
#else
  const Words a = rounded_to_bfloat16(first), b = rounded_to_bfloat16(second);
#if defined(__AVX2__)
  const __m256i packed = _mm256_packus_epi32((__m256i)(a >> 16), (__m256i)(b >> 16));
  return (Vec<uint16_t>)_mm256_permute4x64_epi64(packed, 0b11011000);
#else
  return shuffle<EveryOtherLane<1>>((Vec<uint16_t>)a, (Vec<uint16_t>)b);
#endif
#endif
}

FM_INLINE Floats from_float16(Shorts bits) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(-1, (__m256i)bits);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)bits);
#elif defined(__aarch64__)
  return vcvt_f32_f16((float16x4_t)bits);
#else
  const Words word = widen(bits);
  const Ints magnitude = (Ints)(word & 0x7FFF);
  const Floats subnormal = __builtin_convertvector(magnitude, Floats) * 0x1p-24f;
  const Ints bias = magnitude >= 0x7C00 ? splat<Ints>(224 << 23) : splat<Ints>(112 << 23);
  const Ints result = magnitude < 0x400 ? (Ints)subnormal : (magnitude << 13) + bias;
  return (Floats)((Words)result | (word & 0x8000) << 16);
#endif
}

FM_INLINE Shorts to_float16(Floats value) {
#if defined(__AVX512F__)
  return (Shorts)_mm512_maskz_cvtps_ph(-1, value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Shorts)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  return (Shorts)vcvt_f16_f32(value);
#else
  const Floats magnitude = abs(value);
  const Words bits = (Words)magnitude;
  // Floats from 0.5 up are 2^-24 apart, as half's subnormals are, so the addition rounds them.
  const Words subnormal = (Words)(magnitude + 0.5f) - (126u << 23);
  const Words normal = (bits - (112u << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
  const Words special = value == value ? splat<Words>(0x7C00) : splat<Words>(0x7E00);
  const Words result = magnitude < 0x1p-14f ? subnormal : magnitude < 65536.f ? normal : special;
  return narrow(result | ((Words)value >> 16 & 0x8000));
#endif
}

}  // namespace
}  // namespace fm
