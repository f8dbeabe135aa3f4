// Builds a column chunk's dictionary in a hash table that all of its pages' blocks share.
// A slot holds one more than the item that first had its value.
#pragma once
#include "values.cuh"

__device__ __forceinline__ bool has_overflowed(const OutputChunk& chunk) {
  const volatile u64* counters = chunk.counters;
  return counters[0] > chunk.max_entries || counters[1] > MAX_DICTIONARY_BYTES;
}

// Gives an item its code. Returns false once the dictionary has outgrown its limits.
__device__ __forceinline__ bool insert_item(const OutputChunk& chunk, int item) {
  const u32 slot_count = 2 * chunk.max_entries;
  const u64 key = key_of(chunk, item);
  u32 slot = __umulhi((key ^ key >> 32) * 0x2545F4914F6CDD1Dull >> 32, slot_count);
  while (true) {
    int holder = ((const volatile int*)chunk.slots)[slot];
    if (!holder) {
      if (has_overflowed(chunk)) return false;
      holder = atomicCAS(chunk.slots + slot, 0, item + 1);
    }
    if (!holder) {
      const u64 code = atomicAdd(chunk.counters, 1ull);
      atomicAdd(chunk.counters + 1, u64(plain_bytes_of(chunk, item)));
      if (code < chunk.max_entries) chunk.entries[code] = item;
      chunk.codes[item] = code;
      return true;
    }
    // The holder's thread may not have its code yet, so the encoder looks that up.
    const int other = holder - 1;
    if (has_exact_key(chunk) ? key_of(chunk, other) == key : !compare_items(chunk, item, other, MAX_DICTIONARY_BYTES)) {
      chunk.codes[item] = ~other;
      return true;
    }
    if (has_overflowed(chunk)) return false;  // The table may be full.
    slot = slot + 1 == slot_count ? 0 : slot + 1;
  }
}

__device__ __forceinline__ u32 code_of(const OutputChunk& chunk, i64 item) {
  const int code = chunk.codes[item];
  return code < 0 ? chunk.codes[~code] : code;
}
