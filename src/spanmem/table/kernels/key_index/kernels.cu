// Builds and searches an index of integer keys. __init__.py describes it.
#include "../compare.cuh"
#include "lookup.cuh"

constexpr int THREADS = 256, ITEMS = 8, TILE = THREADS * ITEMS;

// A key column. Its digit is a value's distance from `low`, and `span` + 1 for a null.
struct Digits { ColumnDescriptor column; u64 low, span; };
// Where the slots are: in a bitmap, or if there is none in the hash table.
struct Slots { RankedBits* bitmap; HashedWords hashed; };
// The extremes of a column as unsigned words in the same order. They start as zeros.
struct Extremes { u64 not_least, greatest; };

#define EACH_ITEM _Pragma("unroll") for (int i = 0; i < ITEMS; i++)

__device__ __forceinline__ i64 row_of(int item) { return i64(blockIdx.x) * TILE + item * THREADS + threadIdx.x; }

// The last row stands in for those past the end, so that all of a thread's loads are in flight.
__device__ __forceinline__ i64 row_within(int item, i64 count) { return min(row_of(item), count - 1); }

__device__ __forceinline__ void load_values(const ColumnDescriptor& key, i64 count, u64* values) {
  if (key.width == 8) {
    EACH_ITEM values[i] = ((const u64*)key.data)[row_within(i, count)];
  } else if (key.width == 4) {
    EACH_ITEM values[i] = ((const u32*)key.data)[row_within(i, count)];
  } else {
    EACH_ITEM values[i] = unsigned_at(key, row_within(i, count));
  }
  const int spare = key.kind == SIGNED ? 64 - 8 * key.width : 0;
  EACH_ITEM values[i] = i64(values[i] << spare) >> spare;
}

__device__ __forceinline__ void load_digits(const Digits& key, i64 count, u64* digits) {
  load_values(key.column, count, digits);
  EACH_ITEM digits[i] = is_null(key.column, row_within(i, count)) ? key.span + 1 : digits[i] - key.low;
}

__device__ __forceinline__ i64 slot_of(const Slots& slots, u64 word) {
  return slots.bitmap ? dense_slot(slots.bitmap, word) : hashed_slot(slots.hashed, word);
}

extern "C" __global__ void __launch_bounds__(THREADS) find_extremes(i64 count, ColumnDescriptor key, Extremes* found) {
  u64 values[ITEMS];
  load_values(key, count, values);
  Extremes own = {};
  EACH_ITEM {
    if (is_null(key, row_within(i, count))) continue;
    own.not_least = max(own.not_least, ~(values[i] ^ SIGN_BIT));
    own.greatest = max(own.greatest, values[i] ^ SIGN_BIT);
  }
  for (int step = 16; step; step /= 2) {
    own.not_least = max(own.not_least, __shfl_xor_sync(ALL_LANES, own.not_least, step));
    own.greatest = max(own.greatest, __shfl_xor_sync(ALL_LANES, own.greatest, step));
  }
  __shared__ Extremes by_warp[THREADS / 32];
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = own;
  __syncthreads();
  if (threadIdx.x) return;
  for (const Extremes& other : by_warp) {
    own.not_least = max(own.not_least, other.not_least);
    own.greatest = max(own.greatest, other.greatest);
  }
  atomicMax(&found->not_least, own.not_least);
  atomicMax(&found->greatest, own.greatest);
}

// Adds each row's digit, times `stride`, to its word. With `starts`, the words are not read.
extern "C" __global__ void __launch_bounds__(THREADS)
    add_digits(i64 count, Digits key, u64 stride, i64 starts, u64* words) {
  u64 digits[ITEMS];
  load_digits(key, count, digits);
  EACH_ITEM if (row_of(i) < count) words[row_of(i)] = digits[i] * stride + (starts ? 0 : words[row_of(i)]);
}

// Stores each row's digit in `width` bytes, and 0 for a null.
extern "C" __global__ void __launch_bounds__(THREADS) narrow_digits(i64 count, Digits key, i64 width, u8* narrow) {
  u64 digits[ITEMS];
  load_digits(key, count, digits);
  EACH_ITEM {
    const i64 row = row_of(i);
    const u32 digit = digits[i] > key.span ? 0 : digits[i];
    if (row >= count) return;
    if (width == 4) ((u32*)narrow)[row] = digit;
    else if (width == 2) ((u16*)narrow)[row] = digit;
    else narrow[row] = digit;
  }
}

// Sets the bit of each word. `are_first` is null, or gets a bit for each row, which is set for one
// row of each key.
extern "C" __global__ void __launch_bounds__(THREADS)
    set_bits(i64 count, Digits key, RankedBits* bitmap, u32* are_first) {
  u64 words[ITEMS];
  u32 seen[ITEMS];
  load_digits(key, count, words);
  EACH_ITEM seen[i] = __ldcg(&bitmap[words[i] / 32].bits);
  EACH_ITEM {
    // Equal keys are often neighbours, and only one of those need try.
    const bool repeats = __shfl_up_sync(ALL_LANES, words[i], 1) == words[i] && threadIdx.x % 32;
    const u32 bit = 1u << words[i] % 32;
    bool is_first = row_of(i) < count && !repeats && !(seen[i] & bit);
    if (is_first) is_first = !(atomicOr(&bitmap[words[i] / 32].bits, bit) & bit);
    const u32 firsts = __ballot_sync(ALL_LANES, is_first);
    if (are_first && threadIdx.x % 32 == 0 && row_of(i) < count) are_first[row_of(i) / 32] = firsts;
  }
}

// Counts the bits of each tile into `totals`. With `ranks`, it reads their prefix sums instead, and
// fills in `before`.
extern "C" __global__ void __launch_bounds__(THREADS) rank_bits(i64 count, RankedBits* bitmap, i64* totals, i64 ranks) {
  const i64 first = thread_number() * ITEMS;
  u32 bits[ITEMS], own = 0;
  EACH_ITEM bits[i] = first + i < count ? bitmap[first + i].bits : 0;
  EACH_ITEM own += __popc(bits[i]);
  const BlockSums sums = block_sums(own);
  if (!ranks) {
    if (!threadIdx.x) totals[blockIdx.x] = sums.total;
    return;
  }
  u32 before = totals[blockIdx.x] + sums.before;
  EACH_ITEM {
    if (bits[i]) bitmap[first + i].before = before;
    before += __popc(bits[i]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) insert_words(i64 count, Digits key, HashedWords table) {
  u64 words[ITEMS];
  load_digits(key, count, words);
  EACH_ITEM {
    if (row_of(i) >= count) return;
    const u64 hash = scramble(words[i]);
    for (i64 slot = __umul64hi(hash, table.capacity);; slot = slot + 1 == table.capacity ? 0 : slot + 1) {
      u64 entry = __ldcg(table.entries + slot);
      if (!entry) entry = atomicCAS(table.entries + slot, 0, words[i] + 1);
      if (!entry && table.bloom) atomicOr(table.bloom + __umul64hi(hash, table.bloom_blocks), bloom_bits(hash));
      if (!entry || entry == words[i] + 1) break;
    }
  }
}

// Chains the rows of each slot, from `heads` through `next`. `heads` starts as -1 and `lengths` as
// zeros. `longest` gets the length of the longest chain, and linking stops once that passes `limit`.
extern "C" __global__ void __launch_bounds__(THREADS)
    link_rows(i64 count, Digits key, Slots slots, int* heads, int* next, u32* lengths, i64 limit, u64* longest) {
  u64 words[ITEMS];
  load_digits(key, count, words);
  const u64 known = __ldcg(longest);
  u32 own = 1;
  EACH_ITEM {
    if (row_of(i) >= count || known > limit) break;
    const i64 slot = slot_of(slots, words[i]);
    const int before = atomicExch(heads + slot, int(row_of(i)));
    next[row_of(i)] = before;
    if (before >= 0) own = max(own, atomicAdd(lengths + slot, 1) + 2);
  }
  if (own > known) atomicMax(longest, u64(own));
}

// Gives each row the head of its key's chain, or 0 if there are no `heads`. Other rows get -1.
extern "C" __global__ void __launch_bounds__(THREADS)
    find_rows(i64 count, Digits key, Slots slots, const int* heads, int* found) {
  u64 words[ITEMS];
  load_digits(key, count, words);
  EACH_ITEM {
    const i64 slot = words[i] <= key.span ? slot_of(slots, words[i]) : -1;
    if (row_of(i) < count) found[row_of(i)] = slot < 0 ? -1 : heads ? heads[slot] : 0;
  }
}

// Gives each row its slot as its group, and each group the row that `set_bits` marked.
extern "C" __global__ void __launch_bounds__(THREADS) number_groups(i64 count, Digits key, const RankedBits* bitmap,
                                                                    const u32* are_first, int* groups, int* firsts) {
  u64 words[ITEMS];
  int found[ITEMS];
  load_digits(key, count, words);
  EACH_ITEM found[i] = dense_slot(bitmap, words[i]);
  EACH_ITEM {
    const i64 row = row_of(i);
    if (row >= count) return;
    groups[row] = found[i];
    if (are_first[row / 32] >> row % 32 & 1) firsts[found[i]] = row;
  }
}
