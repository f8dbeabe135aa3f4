// An open-addressed table from keys to row numbers.
//
// A key of 0 marks a free slot, so the key 0 has the slot after the last. A key that is removed
// keeps its slot, with no row, until the table is next rebuilt.
#include "../rows/rows.cuh"

struct __align__(16) Slot {
  u64 key, entry;
};  // the entry is its row plus 1
struct KeyTable {
  Slot* slots;
  i64 capacity;
  u64 seed;
};

__device__ __forceinline__ u64 home_slot(const KeyTable& table, u64 key) {
  return key ? __umul64hi(fold(table.seed, key), table.capacity) : table.capacity;
}

// Returns the key's slot, or the free one that ends its run.
__device__ __forceinline__ Slot* search(const KeyTable& table, u64 key, Slot& seen) {
  for (u64 at = home_slot(table, key);; at = at + 1 == table.capacity ? 0 : at + 1) {
    seen = table.slots[at];
    if (seen.key == key || !seen.key) return table.slots + at;
  }
}

extern "C" __global__ void find(i64 count, const u64* keys, KeyTable table, i64* rows) {
  const i64 i = thread_number();
  if (i >= count) return;
  Slot seen;
  search(table, keys[i], seen);
  rows[i] = seen.entry - 1;
}

// Writes the row that each key had. Of equal keys, only one gets it.
extern "C" __global__ void remove_keys(i64 count, const u64* keys, KeyTable table, i64* rows) {
  const i64 i = thread_number();
  if (i >= count) return;
  Slot seen, *slot = search(table, keys[i], seen);
  rows[i] = (seen.entry ? atomicExch(&slot->entry, 0) : 0) - 1;
}

// The keys must be distinct, and there must be room for them.
extern "C" __global__ void insert(i64 count, const u64* keys, KeyTable table, const i64* rows) {
  const i64 i = thread_number();
  if (i >= count) return;
  const u64 key = keys[i];
  for (u64 at = home_slot(table, key);; at = at + 1 == table.capacity ? 0 : at + 1) {
    const u64 seen = atomicCAS(&table.slots[at].key, 0, key);
    if (!seen || seen == key) {
      table.slots[at].entry = rows[i] + 1;
      return;
    }
  }
}

extern "C" __global__ void mark_found(i64 count, const i64* rows, u8* found) {
  if (thread_number() < count) found[thread_number()] = rows[thread_number()] >= 0;
}
