// The offsets of lists or text, which have 4 bytes each, or 8 where they count too far for that.
#pragma once

#include "../../device/kernels/words.cuh"

struct Offsets { u8* data; i64 width; };

// Reads an offset, which the running kernel must not write.
__device__ __forceinline__ i64 offset_at(const Offsets& offsets, i64 item) {
  if (offsets.width == 4) return __ldg((const int*)offsets.data + item);
  return __ldg((const i64*)offsets.data + item);
}

__device__ __forceinline__ void store_offset(const Offsets& offsets, i64 item, i64 value) {
  if (offsets.width == 4) ((int*)offsets.data)[item] = value;
  else ((i64*)offsets.data)[item] = value;
}

// Calls `function` with the offsets as an array of their own type, so that its loops need not branch.
template <typename Function>
__device__ __forceinline__ void with_offsets(const Offsets& offsets, Function function) {
  if (offsets.width == 4) function((int*)offsets.data);
  else function((i64*)offsets.data);
}
