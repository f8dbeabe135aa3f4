// Where rows lie. __init__.py describes the struct.
#pragma once
#include "../../../table/kernels/hash/keys.cuh"

struct Chunk { i64 first, origin; };
struct Rows { u8* origin; i64 stride, first, length; const Chunk* chunks; i64 chunk_count; };

__device__ __forceinline__ bool has(const Rows& rows, i64 id) { return u64(id - rows.first) < u64(rows.length); }

__device__ __forceinline__ u8* row_at(const Rows& rows, i64 id) {
  u8* row = rows.origin + id * rows.stride;
  if (!rows.chunks) return row;
  int low = 0;
  for (int left = rows.chunk_count; left > 1; left -= left / 2)
    if (__ldg(&rows.chunks[low + left / 2].first) <= id) low += left / 2;
  return row + __ldg(&rows.chunks[low].origin);
}

// With no ids, an item stands for the row of its own number.
__device__ __forceinline__ i64 id_at(const i64* ids, i64 i) { return ids ? ids[i] : i; }

// Adds 1 to a counter for each lane that calls, with one atomic for lanes that name the same.
// Gives the value before this lane's.
__device__ __forceinline__ u32 take_number(u32* counters, u32 which) {
  const u32 same = __match_any_sync(__activemask(), which), lane = threadIdx.x % 32;
  const int leader = __ffs(same) - 1;
  const u32 before = lane == leader ? atomicAdd(counters + which, __popc(same)) : 0;
  return __shfl_sync(same, before, leader) + __popc(same & (1u << lane) - 1);
}
