// An open-addressed table of distinct keys, and a Bloom filter.
//
// A lone key of up to 8 bytes is its slot's word. Other keys are compared with the first row that
// had them, and the word is 32 bits of their hash over that row's number. A word of 0 marks a free
// slot, so a lone 0 and a lone null have the two slots after the last.
#include "../compare.cuh"

constexpr int THREADS = 256, ITEMS = 4, TILE = THREADS * ITEMS;
constexpr u64 SEED = 0x7461626C65;

struct __align__(16) Slot { u64 word, entry; };  // the entry is its group plus 1
struct SlotArray { Slot* slots; i64 capacity; };
struct KeyColumns {
  ColumnDescriptor first;
  const ColumnDescriptor* descriptors;  // null for a lone word
  i64 key_count;
};
struct InsertProgress { u64 groups, overfull; };

struct Wanted { u64 word, place; };

// These two are calls, since a copy for each of a thread's rows takes ten times as long to compile.
__device__ __noinline__ u64 hash_of(const ColumnDescriptor* keys, int key_count, i64 row) {
  u64 hash = SEED;
#pragma unroll 1
  for (int k = 0; k < key_count; k++) hash = fold(hash, digest_at(keys[k], row));
  return hash;
}

__device__ __noinline__ bool are_equal(const ColumnDescriptor* a, u32 i, const ColumnDescriptor* b, u32 j,
                                       int key_count) {
  return !compare_rows(a, i, b, j, key_count, nullptr);
}

// Finds the word to look for and the slot to start at, for each of a thread's rows.
template <bool LONE>
__device__ __forceinline__ void prepare(const KeyColumns& keys, const SlotArray& table, const i64* rows,
                                        Wanted* wanted) {
  const ColumnDescriptor& key = keys.first;
  if (LONE && key.width == 8 && key.kind != FLOAT) {
#pragma unroll
    for (int i = 0; i < ITEMS; i++) wanted[i].word = __ldcs((const u64*)key.data + rows[i]);
  } else if (LONE) {
#pragma unroll
    for (int i = 0; i < ITEMS; i++) wanted[i].word = word_at(key, rows[i]);
  } else {
#pragma unroll
    for (int i = 0; i < ITEMS; i++) wanted[i].word = hash_of(keys.descriptors, keys.key_count, rows[i]);
  }
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    Wanted& own = wanted[i];
    own.place = __umul64hi(LONE ? fold(SEED, own.word) : own.word, table.capacity);
    if (!LONE) own.word = own.word << 32 | rows[i] + 1;
    else if (is_null(key, rows[i])) own = {.word = 1, .place = u64(table.capacity + 1)};
    else if (!own.word) own = {.word = 1, .place = u64(table.capacity)};
  }
}

template <bool LONE>
__device__ __forceinline__ bool matches(u64 found, const ColumnDescriptor* stored, u64 word, const KeyColumns& keys) {
  if (LONE) return found == word;
  return found >> 32 == word >> 32 &&
         are_equal(stored, u32(found) - 1, keys.descriptors, u32(word) - 1, keys.key_count);
}

// Reads a slot through L1, which may be stale: a free slot or a missing entry is asked for again.
__device__ __forceinline__ Slot peek(const Slot* slot) {
  Slot seen;
  asm volatile("ld.global.ca.v2.u64 {%0, %1}, [%2];" : "=l"(seen.word), "=l"(seen.entry) : "l"(slot));
  return seen;
}

// A block claims slots, numbers the new groups, and publishes them before it waits for any other's.
// With no `firsts` a group is named by its first row instead, and published while its slot is still
// in L2. With a `stride` it takes one row from each run of so many, and only counts.
template <bool LONE>
__device__ __forceinline__ void insert(i64 count, KeyColumns keys, SlotArray table, i64 max_groups, i64 stride,
                                       InsertProgress* progress, int* groups, int* firsts) {
  __shared__ u32 warp_sums[THREADS / 32], first_new;
  const bool may_fill = max_groups < count;
  if (may_fill && __syncthreads_or(!threadIdx.x && *(volatile u64*)&progress->overfull)) return;
  const i64 first = i64(blockIdx.x) * TILE + threadIdx.x;
  i64 rows[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    rows[i] = min(first + i * THREADS, count - 1);
    if (stride) rows[i] = rows[i] * stride + __umul64hi(fold(0, rows[i]), stride);
  }
  Wanted wanted[ITEMS];
  prepare<LONE>(keys, table, rows, wanted);
  auto publish = [&](u64 place, u32 number) { *(volatile u64*)&table.slots[place].entry = number; };

  u32 claimed = 0, numbers[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    numbers[i] = 1;
    if (first + i * THREADS >= count) continue;
    u64& place = wanted[i].place;
    Slot seen = peek(table.slots + place);  // no sooner, or L2 drops it before it is claimed
    for (int steps = 0;; steps++) {
      if (!seen.word) seen = {.word = atomicCAS(&table.slots[place].word, 0, wanted[i].word), .entry = 0};
      claimed |= u32(!seen.word) << i;
      if (!seen.word && !firsts) publish(place, seen.entry = rows[i] + 1);
      if (!seen.word || matches<LONE>(seen.word, keys.descriptors, wanted[i].word, keys)) {
        numbers[i] = seen.entry;
        break;
      }
      if (may_fill && steps == 512) {
        progress->overfull = 1;
        break;
      }
      place = place + 1 == table.capacity ? 0 : place + 1;
      seen = peek(table.slots + place);
    }
  }

  if (__syncthreads_or(claimed)) {
    u32 number = block_exclusive_sum(u32(__popc(claimed)), warp_sums);
    if (threadIdx.x == THREADS - 1) {
      const u32 added = number + __popc(claimed);
      first_new = atomicAdd(&progress->groups, added);
      if (first_new + added > max_groups) progress->overfull = 1;
    }
    __syncthreads();
    number += first_new;
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      if (!firsts || !(claimed >> i & 1)) continue;
      firsts[number] = rows[i];
      number++;
      numbers[i] = number;
      publish(wanted[i].place, number);
    }
    __syncthreads();
  }
  if (!groups) return;
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    while (!numbers[i]) numbers[i] = *(volatile u64*)&table.slots[wanted[i].place].entry;
    if (first + i * THREADS < count) __stcs(groups + rows[i], int(numbers[i] - 1));
  }
}

// Gives each row's group, or -1.
template <bool LONE>
__device__ __forceinline__ void find(i64 count, KeyColumns keys, SlotArray table, const ColumnDescriptor* stored,
                                     i64 nulls_equal, int* found) {
  const i64 first = i64(blockIdx.x) * TILE + threadIdx.x;
  i64 rows[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; i++) rows[i] = min(first + i * THREADS, count - 1);
  Wanted wanted[ITEMS];
  prepare<LONE>(keys, table, rows, wanted);
  auto load = [&](u64 place) { return __ldg((const ulonglong2*)table.slots + place); };
  ulonglong2 seen[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; i++) seen[i] = load(wanted[i].place);
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    if (!nulls_equal)
      for (int k = 0; k < (LONE ? 1 : keys.key_count); k++)
        if (is_null(LONE ? keys.first : keys.descriptors[k], rows[i])) seen[i].x = 0;
    u64 place = wanted[i].place;
    while (seen[i].x && !matches<LONE>(seen[i].x, stored, wanted[i].word, keys)) {
      place = place + 1 == table.capacity ? 0 : place + 1;
      seen[i] = load(place);
    }
    const int answer = seen[i].x ? int(seen[i].y) - 1 : -1;
    if (first + i * THREADS < count) __stcs(found + rows[i], answer);
  }
}

#define KERNELS(suffix, LONE)                                                                                     \
  extern "C" __global__ void __launch_bounds__(THREADS)                                                           \
      insert_##suffix(i64 count, KeyColumns keys, SlotArray table, i64 max_groups, i64 stride,                    \
                      InsertProgress* progress, int* groups, int* firsts) {                                       \
    insert<LONE>(count, keys, table, max_groups, stride, progress, groups, firsts);                               \
  }                                                                                                               \
  extern "C" __global__ void __launch_bounds__(THREADS) find_##suffix(                                            \
      i64 count, KeyColumns keys, SlotArray table, const ColumnDescriptor* stored, i64 nulls_equal, int* found) { \
    find<LONE>(count, keys, table, stored, nulls_equal, found);                                                   \
  }
KERNELS(words, true)
KERNELS(rows, false)

// Lists each group's rows from its offset on. `placed` starts as zeros.
extern "C" __global__ void list_members(i64 count, const int* groups, const i64* offsets, u32* placed,
                                        int* members) {
  const i64 row = thread_number();
  const u32 active = __ballot_sync(ALL_LANES, row < count);
  if (row >= count) return;
  const int group = groups[row], lane = threadIdx.x % 32;
  const u32 same = __match_any_sync(active, group);
  const int leader = __ffs(same) - 1;
  const u32 before = lane == leader ? atomicAdd(placed + group, __popc(same)) : 0;
  members[offsets[group] + __shfl_sync(active, before, leader) + __popc(same & (1u << lane) - 1)] = row;
}

// Sets the flag of each row that was found.
extern "C" __global__ void mark(i64 count, const int* found, u8* flags) {
  const i64 row = thread_number();
  if (row < count && found[row] >= 0 && !flags[found[row]]) flags[found[row]] = 1;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    write_hashes(i64 count, const ColumnDescriptor* keys, i64 key_count, u64 seed, u64* hashes) {
  hash_rows<ITEMS>(keys, key_count, seed, i64(blockIdx.x) * TILE + threadIdx.x, THREADS, count,
                   [&](i64 row, u64 hash) { hashes[row] = hash; });
}

// A key has five bits of one word of the filter. With no `flags`, they are set rather than tested.
extern "C" __global__ void __launch_bounds__(THREADS)
    bloom(i64 count, const ColumnDescriptor* keys, i64 key_count, u64* words, i64 word_count, u8* flags) {
  const i64 first = i64(blockIdx.x) * TILE + threadIdx.x;
  hash_rows<ITEMS>(keys, key_count, SEED + 1, first, THREADS, count, [&](i64 row, u64 hash) {
    u64 bits = 0, *word = words + __umul64hi(hash, word_count);
#pragma unroll
    for (int i = 0; i < 5; i++) bits |= 1ull << (hash >> 6 * i & 63);
    const bool there = (*word & bits) == bits;
    if (flags) flags[row] = there;
    else if (!there) atomicOr(word, bits);
  });
}
