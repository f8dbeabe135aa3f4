// Values of any column buffer's width, and how to store them.
#pragma once
#include "../../../device/kernels/words.cuh"

struct Wide { uint4 low, high; };

// Calls `function` with a value of the type that is `width` bytes wide.
template <typename Function>
__device__ __forceinline__ void with_word(int width, Function function) {
  if (width == 8) function(u64());
  else if (width == 1) function(u8());
  else if (width == 4) function(u32());
  else if (width == 16) function(uint4());
  else if (width == 2) function(u16());
  else function(Wide());
}

// The ends of a run share their sectors with other tiles' runs, so ask L2 to evict these stores
// last, for the halves to meet there. The policy is made beside each store on purpose: made once,
// it measures 15% slower on an H100 with 256 slots.
template <typename Word>
__device__ __forceinline__ void store_lingering(Word* target, Word value) {
#define STORE(type, operands, ...)                                                        \
  asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_last.b64 policy, 1.0;" \
               "st.global.L2::cache_hint." type " [%0], " operands ", policy; }" ::"l"(target), \
               __VA_ARGS__)
  if constexpr (sizeof(Word) == 1) STORE("u8", "%1", "r"(u32(value)));
  else if constexpr (sizeof(Word) == 2) STORE("u16", "%1", "h"(value));
  else if constexpr (sizeof(Word) == 4) STORE("u32", "%1", "r"(value));
  else if constexpr (sizeof(Word) == 8) STORE("u64", "%1", "l"(value));
  else if constexpr (sizeof(Word) == 16)
    STORE("v4.u32", "{%1, %2, %3, %4}", "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
  else *target = value;  // whole sectors
#undef STORE
}
