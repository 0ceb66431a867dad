// Reading and writing stored dtypes as the arithmetic type T, by element and by vector.
#pragma once

#include "elementwise/pass.h"
#include "simd/simd.h"

namespace fm {
namespace {

struct Bfloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// Calls `action` with `data` as a pointer to what `dtype` stores.
template <class Action>
FM_INLINE auto with_type(Dtype dtype, char* data, Action action) {
  if (dtype == Dtype::kFloat32) return action(reinterpret_cast<float*>(data));
  if (dtype == Dtype::kBfloat16) return action(reinterpret_cast<Bfloat16*>(data));
  if (dtype == Dtype::kFloat16) return action(reinterpret_cast<Float16*>(data));
  if (dtype == Dtype::kFloat64) return action(reinterpret_cast<double*>(data));
  if (dtype == Dtype::kInt64) return action(reinterpret_cast<int64_t*>(data));
  return action(reinterpret_cast<uint8_t*>(data));
}

template <class T>
constexpr Dtype kDtypeOf = std::is_same_v<T, float> ? Dtype::kFloat32 : Dtype::kFloat64;

FM_INLINE float read(const float* from) { return *from; }
FM_INLINE double read(const double* from) { return *from; }
FM_INLINE double read(const int64_t* from) { return *from; }
FM_INLINE float read(const uint8_t* from) { return *from != 0; }
FM_INLINE float read(const Float16* from) { return from_float16(Shorts{from->bits})[0]; }
FM_INLINE float read(const Bfloat16* from) {
  const uint32_t bits = uint32_t{from->bits} << 16;
  return load<float>(&bits);
}

template <class Stored, class T>
FM_INLINE void write(Stored* to, T value) {
  if constexpr (std::is_same_v<Stored, Bfloat16>) {
    to->bits = to_bfloat16(Floats{float(value)})[0];
  } else if constexpr (std::is_same_v<Stored, Float16>) {
    to->bits = to_float16(Floats{float(value)})[0];
  } else {
    *to = value;
  }
}

template <class T, class Stored>
FM_INLINE Vec<T> read_vector(const Stored* from) {
  if constexpr (std::is_floating_point_v<Stored> && std::is_same_v<T, double>) {
    return load_as_doubles(from);
  } else if constexpr (std::is_floating_point_v<Stored> || std::is_same_v<Stored, int64_t>) {
    return __builtin_convertvector(load<Vec<Stored, kLanes<T>>>(from), Vec<T>);
  } else if constexpr (std::is_same_v<T, double>) {
    Vec<T> value{};
    for (int i = 0; i < kLanes<T>; ++i) value[i] = read(from + i);
    return value;
  } else if constexpr (std::is_same_v<Stored, Bfloat16>) {
    return from_bfloat16(load<Shorts>(from));
  } else if constexpr (std::is_same_v<Stored, Float16>) {
    return from_float16(load<Shorts>(from));
  } else {
    return widen(load<Bytes>(from)) != 0 ? splat<Floats>(1) : Floats{};
  }
}

template <class Stored, class V>
FM_INLINE void write_vector(Stored* to, V value) {
  if constexpr (std::is_floating_point_v<Stored>) {
    store(to, __builtin_convertvector(value, Vec<Stored, kLanesOf<V>>));
  } else if constexpr (std::is_same_v<V, Floats> && std::is_same_v<Stored, Bfloat16>) {
    store(to, to_bfloat16(value));
  } else if constexpr (std::is_same_v<V, Floats> && std::is_same_v<Stored, Float16>) {
    store(to, to_float16(value));
  } else {
    for (int i = 0; i < kLanesOf<V>; ++i) write(to + i, value[i]);
  }
}

// The same two for the first `lanes` of a vector, where it is stored as T or as half a float.
template <class T, class Stored>
constexpr bool kHasLanes = std::is_same_v<Stored, T> || (sizeof(Stored) == 2 && sizeof(T) == 4);

template <class T, class Stored>
FM_INLINE Vec<T> read_lanes(const Stored* from, int lanes) {
  if constexpr (std::is_same_v<Stored, Bfloat16>) {
    return from_bfloat16(load_lanes<Shorts>(from, lanes));
  } else if constexpr (std::is_same_v<Stored, Float16>) {
    return from_float16(load_lanes<Shorts>(from, lanes));
  } else {
    static_assert(std::is_same_v<Stored, T>);
    return load_lanes<Vec<T>>(from, lanes);
  }
}

template <class Stored, class V>
FM_INLINE void write_lanes(Stored* to, V value, int lanes) {
  if constexpr (std::is_same_v<Stored, Bfloat16>) {
    store_lanes(to, to_bfloat16(value), lanes);
  } else if constexpr (std::is_same_v<Stored, Float16>) {
    store_lanes(to, to_float16(value), lanes);
  } else {
    static_assert(std::is_same_v<Stored, Lane<V>>);
    store_lanes(to, value, lanes);
  }
}

template <bool BypassCache, class Stored, class V>
FM_INLINE void write_vector_pair(Stored* to, V first, V second) {
  const auto put = [](void* address, auto value) FM_LAMBDA {
    BypassCache ? store_bypassing_cache(address, value) : store(address, value);
  };
  if constexpr (std::is_same_v<V, Floats> && std::is_same_v<Stored, Bfloat16>) {
    put(to, to_bfloat16(first, second));
  } else if constexpr (std::is_same_v<Stored, Lane<V>>) {
    put(to, first);
    put(opaque(to + kLanesOf<V>), second);  // or the compiler may store in falling order
  } else {
    write_vector(to, first);
    write_vector(opaque(to + kLanesOf<V>), second);
  }
}

// `value` as it would read back after being stored as `dtype`.
template <class V>
FM_INLINE V round_to(Dtype dtype, V value) {
  if constexpr (std::is_same_v<V, Floats>) {
    if (dtype == Dtype::kBfloat16) return (V)(rounded_to_bfloat16(value) & 0xFFFF0000);
  }
  return with_type(dtype, nullptr, [&](auto* type) FM_LAMBDA {
    std::remove_pointer_t<decltype(type)> stored[kLanesOf<V>];
    write_vector(stored, value);
    return read_vector<Lane<V>>(stored);
  });
}

constexpr int kPrefetchBytes = 2048;

enum class Writing {
  kPlain,
  kPastCache,
  kFolded,  // each block is added up into one vector
};

// Consecutive elements, in an array itself or in a staging buffer.
struct Stream {
  char* data;
  Dtype dtype;
  Writing writing = Writing::kPlain;
};

// Streams hold T, or beside float one of the narrower dtypes. Anything else is staged, which keeps
// rare conversions out of the inner loop.
template <class T>
constexpr bool streams_directly(Dtype dtype) {
  return dtype != Dtype::kInt64 && (dtype == Dtype::kFloat64) == std::is_same_v<T, double>;
}

template <class T, class Action>
FM_INLINE void with_stream(const Stream& stream, Action action) {
  if (std::is_same_v<T, double> || stream.dtype == Dtype::kFloat32) {
    action(reinterpret_cast<T*>(stream.data));
  } else if (__builtin_expect(stream.dtype == Dtype::kBfloat16, true)) {
    action(reinterpret_cast<Bfloat16*>(stream.data));
  } else if (stream.dtype == Dtype::kFloat16) {
    action(reinterpret_cast<Float16*>(stream.data));
  } else {
    action(reinterpret_cast<uint8_t*>(stream.data));
  }
}

// Beside double, an input may also be float, as for sums that need more digits than their terms.
template <class T, class Action>
FM_INLINE void with_input(const Stream& stream, Action action) {
  if constexpr (std::is_same_v<T, double>) {
    if (stream.dtype == Dtype::kFloat32) return action(reinterpret_cast<float*>(stream.data));
  }
  with_stream<T>(stream, action);
}

}  // namespace
}  // namespace fm
