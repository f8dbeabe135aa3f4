// Finds ids that repeat in a call, and sorts the others by the rank that they go to.
#include "../rows/rows.cuh"

constexpr u64 SEED = 0x72657065617473, OWNER_SEED = 0x6F776E6572;

// A slot holds the number, plus 1, of the item that claimed it. That item leads its equals. An id
// that is not below `length` has no leader, unless `length` is -1. `lasts` may be null.
extern "C" __global__ void lead(i64 count, const i64* ids, i64 length, u32* slots, i64 capacity,
                                int* leaders, int* lasts) {
  const i64 i = thread_number();
  if (i >= count) return;
  const i64 id = ids[i];
  int leader = -1;
  if (length < 0 || u64(id) < u64(length)) {
    for (u64 place = __umul64hi(fold(SEED, id), capacity);; place = place + 1 == capacity ? 0 : place + 1) {
      u32 seen = __ldcg(slots + place);
      if (!seen) seen = atomicCAS(slots + place, 0, i + 1);
      leader = seen ? seen - 1 : i;
      if (!seen || ids[leader] == id) break;
    }
    if (lasts && i > leader && i > __ldcg(lasts + leader)) atomicMax(lasts + leader, int(i));
  }
  leaders[i] = leader;
}

extern "C" __global__ void follow_lasts(i64 count, int* leaders, const int* lasts) {
  const i64 i = thread_number();
  if (i < count && leaders[i] >= 0) leaders[i] = max(leaders[i], lasts[leaders[i]]);
}

// The leaders keep their values, and the others get -1.
extern "C" __global__ void keep_leaders(i64 count, const int* leaders, const i64* values, i64* kept) {
  const i64 i = thread_number();
  if (i < count) kept[i] = leaders[i] == i ? values[i] : -1;
}

// `firsts` has each rank's first id, or is null where keys are hashed. `via` is who gets its ids.
struct Owners { const i64 *firsts, *via; i64 count; };

__device__ __forceinline__ u32 rank_for(const Owners& owners, i64 id) {
  if (!owners.firsts) return __umul64hi(fold(OWNER_SEED, id), owners.count);
  int low = 0;
  for (int left = owners.count; left > 1; left -= left / 2)
    if (owners.firsts[low + left / 2] <= id) low += left / 2;
  return owners.via[low];
}

extern "C" __global__ void count_by_rank(i64 count, const i64* ids, const int* leaders, Owners owners,
                                         u32* sizes, u32* numbers) {
  const i64 i = thread_number();
  if (i < count && leaders[i] == i) numbers[i] = take_number(sizes, rank_for(owners, ids[i]));
}

extern "C" __global__ void sort_by_rank(i64 count, const i64* ids, const int* leaders, Owners owners,
                                        const i64* starts, const u32* numbers, i64* places,
                                        i64* distinct, i64* items) {
  const i64 i = thread_number();
  if (i >= count) return;
  const int leader = leaders[i];
  const i64 place = places[i] = leader < 0 ? -1 : starts[rank_for(owners, ids[i])] + numbers[leader];
  if (leader == i) distinct[place] = ids[i], items[place] = i;
}
