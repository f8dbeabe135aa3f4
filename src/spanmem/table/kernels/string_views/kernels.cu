// A view is four 32-bit words: the length, and then either the bytes themselves, padded with
// zeros, or their first four, the number of their buffer and their offset in it.
#include "../../../device/kernels/words.cuh"

constexpr int INLINE = 12;

extern "C" __global__ void flatten_views(i64 count, const int* views, const u8* const* buffers,
                                         const i64* offsets, u8* text) {
  const i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row >= count) return;
  const int* view = views + 4 * row;
  const i64 start = offsets[row], length = offsets[row + 1] - start;
  const u8* source = length > INLINE ? buffers[view[2]] + view[3] : (const u8*)(view + 1);
  for (i64 i = 0; i < length; i++) text[start + i] = source[i];
}

extern "C" __global__ void build_views(i64 count, const int* offsets, const u8* text, uint4* views) {
  const i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row >= count) return;
  const i64 start = offsets[row], length = offsets[row + 1] - start;
  u32 words[3] = {0, 0, length > INLINE ? u32(start) : 0};
#pragma unroll
  for (int i = 0; i < INLINE; i++)
    if (i < (length > INLINE ? 4 : length)) words[i / 4] |= u32(text[start + i]) << 8 * (i % 4);
  views[row] = make_uint4(u32(length), words[0], words[1], words[2]);
}
