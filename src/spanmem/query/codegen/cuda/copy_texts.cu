// Copies texts that a generated kernel has found into a column. Eight threads share each.
#include "../../../device/kernels/words.cuh"

extern "C" __global__ void copy_texts(i64 count, const u8* const* starts, const int* offsets, u8* text) {
  const i64 row = thread_number() / 8;
  if (row >= count) return;
  const int first = offsets[row], length = offsets[row + 1] - first;
  for (int i = threadIdx.x % 8; i < length; i += 8) text[first + i] = starts[row][i];
}
