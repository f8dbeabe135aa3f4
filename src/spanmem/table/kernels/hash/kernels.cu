#include "keys.cuh"

extern "C" __global__ void write_digests(Kind kind, i64 width, const u8* data, const u8* mask,
                                         const u8* extra, i64 count, u64* digests) {
  const i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row < count) digests[row] = digest_at(Key{kind, width, data, mask, extra}, row);
}
