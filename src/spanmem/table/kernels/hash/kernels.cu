// Digests a dictionary's values once, so that rows can be hashed by looking their codes up.
#include "keys.cuh"

extern "C" __global__ void write_digests(i64 count, ColumnDescriptor key, u64* digests) {
  const i64 row = thread_number();
  if (row < count) digests[row] = digest_at(key, row);
}
