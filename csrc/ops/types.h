// The vector and element types. A rung defines kLanes and kRegisters, includes this file, defines
// fma, widen, from_halves, to_halves and Dots, and then includes ops/run.h. All of it has
// internal linkage, so each rung gets its own copy, compiled for its own instruction set.
#pragma once

#include <cstdint>
#include <cstring>

#define FL_INLINE inline __attribute__((always_inline))
#define FL_COLD __attribute__((noinline, cold, unused))

namespace firstlight {
namespace {

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef float FloatsAnywhere __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Pairs __attribute__((vector_size(4 * kLanes)));  // two in each word
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

enum class Half : uint16_t {};
enum class Bfloat : uint16_t {};

template <class To>
FL_INLINE To read_as(const void* from) {
  To to;
  std::memcpy(&to, from, sizeof to);
  return to;
}

template <class From>
FL_INLINE void write_as(void* to, From from) {
  std::memcpy(to, &from, sizeof from);
}

template <class To, class From>
FL_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return read_as<To>(&from);
}

}  // namespace
}  // namespace firstlight
