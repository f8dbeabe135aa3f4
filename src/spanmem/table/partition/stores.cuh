// Values of any strip's width, and how to store them.
#pragma once
#include "../../device/words.cuh"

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

// The ends of a run share their sectors with other tiles' runs. Asking L2 to evict them last lets
// the halves meet there, so that memory is written once and never read back to be merged.
template <typename Word>
__device__ __forceinline__ void store_lingering(Word* target, Word value) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
#define STORE(type, operands, ...) \
  asm volatile("st.global.L2::cache_hint." type " [%0], " operands ", %1;" ::"l"(target), \
               "l"(policy), __VA_ARGS__)
  if constexpr (sizeof(Word) == 1) STORE("u8", "%2", "r"(u32(value)));
  else if constexpr (sizeof(Word) == 2) STORE("u16", "%2", "h"(value));
  else if constexpr (sizeof(Word) == 4) STORE("u32", "%2", "r"(value));
  else if constexpr (sizeof(Word) == 8) STORE("u64", "%2", "l"(value));
  else if constexpr (sizeof(Word) == 16)
    STORE("v4.u32", "{%2, %3, %4, %5}", "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
  else *target = value;  // whole sectors
#undef STORE
}
