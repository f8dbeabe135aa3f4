// A set-associative cache that keeps the rows asked for most often.
//
// A slot's tag is its id plus 1, or 0. Ids that miss are counted in a sketch, and one takes the
// place of its set's least used row once it has been asked for more often than that.
#include "../kernels/rows/rows.cuh"

constexpr int WAYS = 8, COUNTERS_PER_SLOT = 4;
constexpr u32 MAX_USES = 255, CLAIMED = 1u << 31;
constexpr u64 SEED = 0x6361636865;

// source.py describes the fields.
struct CacheSets {
  i64* tags;
  u32 *uses, *sketch;
  u8* dirty;
  u64* stats;
  i64 set_count;
};

__device__ __forceinline__ i64 set_of(const CacheSets& sets, i64 id) {
  return __umul64hi(fold(SEED, id), sets.set_count) * WAYS;
}
__device__ __forceinline__ u32* sketch_counter(const CacheSets& sets, i64 id) {
  return sets.sketch + __umul64hi(fold(SEED + 1, id), sets.set_count * WAYS * COUNTERS_PER_SLOT);
}

enum ProbePurpose : i64 { READ, WRITE_THROUGH, WRITE_BACK };

// Looks each id up. A hit gets its slot in `slots`, and a miss gets its id in `misses`; the other
// of the two is -1. A negative id gets `absent_slot`.
extern "C" __global__ void probe(i64 count, const i64* ids, CacheSets sets, ProbePurpose purpose,
                                 i64 absent_slot, i64* slots, i64* misses) {
  const i64 i = thread_number(), id = i < count ? ids[i] : -1;
  i64 slot = -1;
  if (id >= 0) {
    const i64 set = set_of(sets, id);
#pragma unroll
    for (int way = 0; way < WAYS; way += 2) {
      const longlong2 tags = __ldg((const longlong2*)(sets.tags + set + way));
      if (tags.x == id + 1) slot = set + way;
      if (tags.y == id + 1) slot = set + way + 1;
    }
    u32* counter = slot < 0 ? sketch_counter(sets, id) : sets.uses + slot;
    if (purpose == READ && __ldcg(counter) < MAX_USES) atomicAdd(counter, 1);
    if (purpose == WRITE_BACK && slot >= 0) sets.dirty[slot] = 1;
  }
  if (i < count) {
    slots[i] = id < 0 ? absent_slot : slot;
    misses[i] = slot < 0 ? id : -1;
  }
  const int hits = __syncthreads_count(slot >= 0), asked = __syncthreads_count(id >= 0);
  if (purpose == READ && !threadIdx.x)
    atomicAdd(sets.stats, hits), atomicAdd(sets.stats + 1, asked - hits);
}

// Lets each of some distinct ids claim the least used slot of its set, if it is more frequent than
// that. `evicted` gets the id of the dirty row that it displaces, or -1.
extern "C" __global__ void admit(i64 count, const i64* ids, CacheSets sets, i64* slots,
                                 i64* evicted) {
  const i64 i = thread_number();
  if (i >= count) return;
  const i64 id = ids[i], set = set_of(sets, id);
  const u32 frequency = id < 0 ? 0 : min(*sketch_counter(sets, id), MAX_USES);
  i64 slot = -1;
  while (frequency && slot < 0) {
    u32 least = frequency, way = 0;
#pragma unroll
    for (int other = 0; other < WAYS; other++) {
      const u32 uses = __ldcg(sets.uses + set + other);
      if (uses < least) {
        least = uses;
        way = other;
      }
    }
    if (least == frequency) break;
    if (atomicCAS(sets.uses + set + way, least, CLAIMED | frequency) == least) slot = set + way;
  }
  slots[i] = slot;
  evicted[i] = slot >= 0 && sets.dirty[slot] ? sets.tags[slot] - 1 : -1;
}

// Gives the claimed slots to their ids, once the rows have been copied in.
extern "C" __global__ void occupy(i64 count, const i64* ids, CacheSets sets, const i64* slots) {
  const i64 i = thread_number(), slot = i < count ? slots[i] : -1;
  if (slot < 0) return;
  sets.tags[slot] = ids[i] + 1;
  sets.uses[slot] &= ~CLAIMED;
  sets.dirty[slot] = 0;
  *sketch_counter(sets, ids[i]) = 0;
}

// Halves the counters. The sketch follows the uses in memory, so one pass halves both.
extern "C" __global__ void age(i64 count, u32* counters) {
  if (thread_number() < count)
    counters[thread_number()] = min(counters[thread_number()], MAX_USES) / 2;
}

// Writes the id in each dirty slot from `first` on, and -1 for the clean ones.
extern "C" __global__ void list_dirty(i64 count, i64 first, CacheSets sets, i64* ids) {
  const i64 i = thread_number();
  if (i >= count) return;
  ids[i] = sets.dirty[first + i] ? sets.tags[first + i] - 1 : -1;
}
