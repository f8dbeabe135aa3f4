// Finds the equal ids in a call, and sorts the distinct ones by the rank that they go to.
#include "../rows/rows.cuh"

constexpr u64 SEED = 0x72657065617473, OWNER_SEED = 0x6F776E6572;

// Inserts the ids in a hash table. A slot holds the number, plus 1, of the item that claimed it,
// which represents all items with its id. An id that is not below `id_limit` has no representative,
// unless `id_limit` is -1. If `last_items` is not null, it gets each representative's last
// duplicate.
extern "C" __global__ void find_representatives(i64 count, const i64* ids, i64 id_limit, u32* slots,
                                                i64 capacity, int* representatives,
                                                int* last_items) {
  const i64 i = thread_number();
  if (i >= count) return;
  const i64 id = ids[i];
  int representative = -1;
  if (id_limit < 0 || u64(id) < u64(id_limit)) {
    for (u64 slot = __umul64hi(fold(SEED, id), capacity);;
         slot = slot + 1 == capacity ? 0 : slot + 1) {
      u32 seen = __ldcg(slots + slot);
      if (!seen) seen = atomicCAS(slots + slot, 0, i + 1);
      representative = seen ? seen - 1 : i;
      if (!seen || ids[representative] == id) break;
    }
    if (last_items && i > representative && i > __ldcg(last_items + representative))
      atomicMax(last_items + representative, int(i));
  }
  representatives[i] = representative;
}

// Makes the last item of each id its representative.
extern "C" __global__ void prefer_last(i64 count, int* representatives, const int* last_items) {
  const i64 i = thread_number();
  if (i < count && representatives[i] >= 0)
    representatives[i] = max(representatives[i], last_items[representatives[i]]);
}

// The representatives keep their values, and the others get -1.
extern "C" __global__ void mask_duplicates(i64 count, const int* representatives, const i64* values,
                                           i64* masked) {
  const i64 i = thread_number();
  if (i < count) masked[i] = representatives[i] == i ? values[i] : -1;
}

// `first_ids` has each shard's first id, or is null where keys are hashed. `destinations` has the
// rank that is asked for each shard.
struct OwnerTable {
  const i64 *first_ids, *destinations;
  i64 ranks;
};

__device__ __forceinline__ u32 rank_for(const OwnerTable& owners, i64 id) {
  if (!owners.first_ids) return __umul64hi(fold(OWNER_SEED, id), owners.ranks);
  int low = 0;
  for (int left = owners.ranks; left > 1; left -= left / 2)
    if (owners.first_ids[low + left / 2] <= id) low += left / 2;
  return owners.destinations[low];
}

// Counts the distinct ids for each rank, and gives each its position among that rank's.
extern "C" __global__ void count_by_rank(i64 count, const i64* ids, const int* representatives,
                                         OwnerTable owners, u32* sizes, u32* positions) {
  const i64 i = thread_number();
  if (i < count && representatives[i] == i)
    positions[i] = take_number(sizes, rank_for(owners, ids[i]));
}

// Writes the outputs that IdsByRank describes in __init__.py.
extern "C" __global__ void sort_by_rank(i64 count, const i64* ids, const int* representatives,
                                        OwnerTable owners, const i64* starts, const u32* positions,
                                        i64* inverse, i64* distinct, i64* items) {
  const i64 i = thread_number();
  if (i >= count) return;
  const int representative = representatives[i];
  const i64 position = inverse[i] =
      representative < 0 ? -1 : starts[rank_for(owners, ids[i])] + positions[representative];
  if (representative == i) {
    distinct[position] = ids[i];
    items[position] = i;
  }
}
