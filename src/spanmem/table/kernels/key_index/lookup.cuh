// Finds the slot of a key's word in a key index, or -1. Generated kernels call these too.
#pragma once
#include "../../../device/kernels/words.cuh"

// Says which of 32 neighbouring words are keys, and how many keys lie before them.
struct __align__(8) RankedBits { u32 bits, before; };

__device__ __forceinline__ i64 dense_slot(const RankedBits* bitmap, u64 word) {
  const RankedBits ranked = bitmap[word / 32];
  const u32 bit = 1u << word % 32;
  return ranked.bits & bit ? i64(ranked.before + __popc(ranked.bits & bit - 1)) : -1;
}

// An open-addressed table, whose entries are words plus 1. One that outgrows the cache has a Bloom
// filter, in which a key has three bits of one block.
struct HashedWords { u64* entries; i64 capacity; u32* bloom; i64 bloom_blocks; };

__device__ __forceinline__ u64 scramble(u64 word) {
  word *= 0x9E3779B97F4A7C15ull;
  return (word ^ word >> 32) * 0xBF58476D1CE4E5B9ull;
}

__device__ __forceinline__ u32 bloom_bits(u64 hash) {
  return 1u << (hash >> 10 & 31) | 1u << (hash >> 15 & 31) | 1u << (hash >> 20 & 31);
}

__device__ __forceinline__ i64 hashed_slot(const HashedWords& table, u64 word) {
  const u64 hash = scramble(word);
  if (table.bloom && bloom_bits(hash) & ~table.bloom[__umul64hi(hash, table.bloom_blocks)]) return -1;
  for (i64 slot = __umul64hi(hash, table.capacity);; slot = slot + 1 == table.capacity ? 0 : slot + 1) {
    const u64 entry = table.entries[slot];
    if (entry == word + 1) return slot;
    if (!entry) return -1;
  }
}
