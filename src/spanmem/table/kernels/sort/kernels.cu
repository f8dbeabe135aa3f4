// A stable sort of row numbers, and a search among sorted rows.
//
// The radix sort takes keys from the last, and each as words from the least significant. It sorts
// by only those bytes of a word that vary. Few rows, or long texts, are merged instead.
#include "../compare.cuh"
#include "../partition/tile.cuh"

constexpr int DIGITS = 256, NULLS = -1, LENGTH = -2;

// How the words of one pass are distributed; see cuda.py. It starts as zeros.
struct WordSpread { u64 not_least, greatest, ones, zeros; };
struct Digit { u64 least; i64 shift; };

// Gives one word of a key that is not null: a text's LENGTH, or the one that `part` numbers.
__device__ __forceinline__ u64 word_of(const ColumnDescriptor& key, i64 row, int part) {
  if (key.kind == WIDE)
    return ((const u64*)(key.data + row * key.width))[part] ^ (8 * part + 8 == key.width ? SIGN_BIT : 0);
  if (key.kind != BYTES) return ordered_at(key, row);
  const Text text = text_at(key, row);
  if (part == LENGTH) return text.length;
  u64 word = 0;
#pragma unroll
  for (int i = 0; i < 8; i++) word = word << 8 | (8 * part + i < text.length ? text.bytes[8 * part + i] : 0);
  return word;
}

extern "C" __global__ void number_rows(i64 count, int* order) {
  if (thread_number() < count) order[thread_number()] = thread_number();
}

extern "C" __global__ void __launch_bounds__(THREADS) extract_words(i64 count, ColumnDescriptor key, i64 part, u64 flip,
                                                                    const int* order, u64* words, WordSpread* spread) {
  WordSpread own = {};
  for (i64 i = i64(blockIdx.x) * TILE + threadIdx.x, n = 0; n < ITEMS && i < count; i += THREADS, n++) {
    const bool null = is_null(key, order[i]);
    const u64 word = part == NULLS ? null ^ flip : null ? 0 : word_of(key, order[i], part) ^ flip;
    words[i] = word;
    if (part == NULLS || !null)
      own = {.not_least = max(own.not_least, ~word),
             .greatest = max(own.greatest, word),
             .ones = own.ones | word,
             .zeros = own.zeros | ~word};
  }
  for (int step = 16; step; step /= 2) {
    own.not_least = max(own.not_least, __shfl_xor_sync(ALL_LANES, own.not_least, step));
    own.greatest = max(own.greatest, __shfl_xor_sync(ALL_LANES, own.greatest, step));
    own.ones |= __shfl_xor_sync(ALL_LANES, own.ones, step);
    own.zeros |= __shfl_xor_sync(ALL_LANES, own.zeros, step);
  }
  if (threadIdx.x % 32) return;
  if (own.not_least > __ldcg(&spread->not_least)) atomicMax(&spread->not_least, own.not_least);
  if (own.greatest > __ldcg(&spread->greatest)) atomicMax(&spread->greatest, own.greatest);
  if (own.ones & ~__ldcg(&spread->ones)) atomicOr(&spread->ones, own.ones);
  if (own.zeros & ~__ldcg(&spread->zeros)) atomicOr(&spread->zeros, own.zeros);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    tally_digits(i64 count, const u64* words, Digit digit, Extent* tallies) {
  __shared__ u32 found[DIGITS];
  if (threadIdx.x < DIGITS) found[threadIdx.x] = 0;
  const i64 first = i64(blockIdx.x) * TILE + threadIdx.x;
  u64 own[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; i++) own[i] = words[min(first + i * THREADS, count - 1)];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < ITEMS; i++)
    if (first + i * THREADS < count) atomicAdd(found + u8(own[i] - digit.least >> digit.shift), 1);
  __syncthreads();
  if (threadIdx.x < DIGITS) tallies[i64(blockIdx.x) * DIGITS + threadIdx.x] = found[threadIdx.x];
}

// Makes one pass of the radix sort.
// `tallies` have been scanned down the tiles, and `totals` has each digit's count.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    move_by_digit(i64 count, const u64* words, const int* order, Digit digit, const Extent* tallies,
                  const i64* totals, u64* new_words, int* new_order) {
  __shared__ __align__(16) u8 sorting[4 * TILE + (6 + 2 * WARPS) * DIGITS];
  __shared__ Slot digits[TILE];
  __shared__ u32 starts[DIGITS], warp_sums[WARPS];
  extern __shared__ __align__(16) u8 staged[];
  u64* near_words = (u64*)staged;
  int* near_order = (int*)(near_words + TILE);
  const i64 first = i64(blockIdx.x) * TILE;
  const int items = items_in_tile(count);
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    const int item = threadIdx.x + i * THREADS;
    const u64 word = __ldg(words + min(first + item, count - 1));
    near_words[item] = word;
    near_order[item] = __ldg(order + min(first + item, count - 1));
    digits[item] = word - digit.least >> digit.shift;
  }
  const u32 start = block_exclusive_sum(threadIdx.x < DIGITS ? u32(totals[threadIdx.x]) : 0, warp_sums);
  if (threadIdx.x < DIGITS) starts[threadIdx.x] = start;
  SortedTile tile(sorting, DIGITS);
  tile.sort(digits, items, DIGITS, tallies + i64(blockIdx.x) * DIGITS);
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    const int position = threadIdx.x + i * THREADS;
    if (position >= items) break;
    const u32 entry = tile.entries[position];
    const u32 to = starts[slot_of(entry)] + tile.shift[slot_of(entry)] + position;
    if (new_words) new_words[to] = near_words[item_of(entry)];
    new_order[to] = near_order[item_of(entry)];
  }
}

// Merges neighbouring sorted runs: each row counts those before it in the other run.
extern "C" __global__ void merge_runs(i64 count, const ColumnDescriptor* keys, i64 key_count, const i64* signs,
                                      i64 run, const int* order, int* new_order) {
  const i64 i = thread_number();
  if (i >= count) return;
  const bool second = i & run;
  const i64 pair = i & -2 * run, other = min(second ? pair : pair + run, count);
  i64 low = other, high = min(other + run, count);
  while (low < high) {
    const i64 middle = (low + high) / 2;
    if (compare_rows(keys, order[middle], keys, order[i], key_count, signs) < second) low = middle + 1;
    else high = middle;
  }
  new_order[pair + (i & run - 1) + low - other] = order[i];
}

// Counts the sorted bounds that lie before each row. With `ties` it gives twice that, plus 1 if the
// row equals the next.
extern "C" __global__ void locate(i64 count, const ColumnDescriptor* keys, const ColumnDescriptor* bounds,
                                  i64 bound_count, i64 key_count, const i64* signs, i64 ties, int* places) {
  const i64 row = thread_number();
  if (row >= count) return;
  int low = 0, high = bound_count, equal = 0;
  while (low < high) {
    const int middle = (low + high) / 2;
    const int order = compare_rows(bounds, middle, keys, row, key_count, signs);
    if (order < 0) {
      low = middle + 1;
    } else {
      high = middle;
      equal = !order;
    }
  }
  places[row] = ties ? 2 * low + equal : low;
}
