// What the generated code of any pipeline may call.
#pragma once
#include "../../../table/kernels/key_index/lookup.cuh"
#include "row_functions.cuh"

template <typename Offset>
__device__ __forceinline__ Text read_text(const Offset* offsets, const u8* bytes) {
  const Offset start = __ldg(offsets);
  return {bytes + start, __ldg(offsets + 1) - start};
}
