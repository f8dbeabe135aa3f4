// Says where rows lie, for every kernel that reads or writes a store.
#pragma once
#include "../../../table/kernels/hash/keys.cuh"

// These are RowChunk and StridedRows in __init__.py, which describes their fields.
struct RowChunk {
  i64 first, origin;
};
struct StridedRows {
  u8* origin;
  i64 stride, first, length;
  const RowChunk* chunks;
  i64 chunk_count;
};

__device__ __forceinline__ bool has(const StridedRows& rows, i64 id) {
  return u64(id - rows.first) < u64(rows.length);
}

// Returns the address of a row that exists. With chunks, a binary search finds the row's.
__device__ __forceinline__ u8* row_at(const StridedRows& rows, i64 id) {
  u8* row = rows.origin + id * rows.stride;
  if (!rows.chunks) return row;
  int low = 0;
  for (int left = rows.chunk_count; left > 1; left -= left / 2)
    if (__ldg(&rows.chunks[low + left / 2].first) <= id) low += left / 2;
  return row + __ldg(&rows.chunks[low].origin);
}

// Returns the id of item i, which with no ids is i itself.
__device__ __forceinline__ i64 id_at(const i64* ids, i64 i) { return ids ? ids[i] : i; }

// Adds 1 to a counter for each lane that calls, with one atomic for lanes that name the same.
// Returns the value before this lane's addition.
__device__ __forceinline__ u32 take_number(u32* counters, u32 which) {
  const u32 same = __match_any_sync(__activemask(), which), lane = threadIdx.x % 32;
  const int leader = __ffs(same) - 1;
  const u32 before = lane == leader ? atomicAdd(counters + which, __popc(same)) : 0;
  return __shfl_sync(same, before, leader) + __popc(same & (1u << lane) - 1);
}
