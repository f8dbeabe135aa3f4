// Gather and filter. An index is a column of integers, in which a null or a negative is no row.
// One with no data stands for the rows from `extra` on.
//
// Whatever is compacted or summed takes three steps: a total for each tile, a scan of those in one
// block, and then each tile again.
#include "../compare.cuh"
#include "../offsets.cuh"
#include "../partition/stores.cuh"

constexpr int THREADS = 256, ITEMS = 4, WARPS = THREADS / 32, TILE = 4096, ROUNDS = TILE / THREADS;

// One column buffer to gather. With no source, the target is a mask that says which rows exist.
struct BufferMove { const u8* source; u8* target; i64 width; };

__device__ __forceinline__ i64 row_at(const ColumnDescriptor& index, i64 item) {
  if (!index.data) return i64(index.extra) + item;
  if (index.kind == SIGNED && index.width == 4 && !index.mask) return ((const int*)index.data)[item];
  return is_null(index, item) ? -1 : i64(word_at(index, item));
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gather(i64 count, ColumnDescriptor index, i64 missing, const BufferMove* moves, i64 move_count) {
  const i64 first = i64(blockIdx.x) * THREADS * ITEMS + threadIdx.x;
  i64 rows[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; i++) rows[i] = row_at(index, min(first + i * THREADS, count - 1));
#pragma unroll
  for (int i = 0; i < ITEMS; i++) rows[i] = rows[i] < 0 ? missing : rows[i];
  for (int m = 0; m < move_count; m++) {
    const BufferMove move = moves[m];
    if (!move.source) {
#pragma unroll
      for (int i = 0; i < ITEMS; i++)
        if (first + i * THREADS < count) move.target[first + i * THREADS] = rows[i] >= 0;
      continue;
    }
    with_word(move.width, [&](auto zero) {
      using Word = decltype(zero);
      Word values[ITEMS];
#pragma unroll
      for (int i = 0; i < ITEMS; i++)
        values[i] = rows[i] < 0 ? zero : ((const Word*)move.source)[rows[i]];
#pragma unroll
      for (int i = 0; i < ITEMS; i++)
        if (first + i * THREADS < count) ((Word*)move.target)[first + i * THREADS] = values[i];
    });
  }
}

__device__ __forceinline__ void store_total(i64 own, i64* totals) {
  __shared__ i64 warp_sums[WARPS];
  const i64 before = block_exclusive_sum(own, warp_sums);
  if (threadIdx.x == THREADS - 1) totals[blockIdx.x] = before + own;
}

// Turns the totals into the sums before each, and gives the sum of all.
extern "C" __global__ void __launch_bounds__(1024) scan_totals(i64 count, i64* totals, i64* sum) {
  __shared__ i64 warp_sums[32];
  const i64 share = (count + 1023) / 1024, first = threadIdx.x * share;
  const i64 end = min(first + share, count);
  i64 own = 0;
  for (i64 i = first; i < end; i++) own += totals[i];
  i64 before = block_exclusive_sum(own, warp_sums);
  for (i64 i = first; i < end; i++) {
    own = totals[i];
    totals[i] = before;
    before += own;
  }
  if (threadIdx.x == 1023) *sum = before;
}

// A warp takes a run of its tile, 32 items at a time.
__device__ __forceinline__ i64 first_of_warp() {
  return i64(blockIdx.x) * TILE + threadIdx.x / 32 * (32 * ROUNDS) + threadIdx.x % 32;
}

// Sums, over the warps before this one, what their last lanes give.
__device__ __forceinline__ i64 before_warp(i64 own) {
  __shared__ i64 warp_sums[WARPS];
  return __shfl_sync(ALL_LANES, block_exclusive_sum(threadIdx.x % 32 == 31 ? own : 0, warp_sums), 0);
}

// Gives a bit for each of this thread's items. A boolean is set if it is true, and a row number if
// it is not negative.
__device__ __forceinline__ u32 selected_items(const ColumnDescriptor& flags, bool wanted, i64 count) {
  const i64 first = first_of_warp();
  u32 set = 0, there = 0;
  auto test = [&](auto is_set) {
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < ROUNDS; i++) bits |= u32(is_set(min(first + 32 * i, count - 1))) << i;
    return bits;
  };
  if (flags.width == 4) set = test([&](i64 item) { return ((const int*)flags.data)[item] >= 0; });
  else set = test([&](i64 item) { return flags.data[item] != 0; });
  if (flags.mask) set &= test([&](i64 item) { return flags.mask[item] != 0; });
#pragma unroll
  for (int i = 0; i < ROUNDS; i++) there |= u32(first + 32 * i < count) << i;
  return (wanted ? set : ~set) & there;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    count_selected(i64 count, ColumnDescriptor flags, i64 wanted, i64* totals) {
  store_total(__popc(selected_items(flags, wanted, count)), totals);
}

// Writes the selection vector. `copies` is null, or gets the selected flags, which are row numbers.
extern "C" __global__ void __launch_bounds__(THREADS)
    list_selected(i64 count, ColumnDescriptor flags, i64 wanted, const i64* totals, int* items, int* copies) {
  const u32 selected = selected_items(flags, wanted, count), below = (1u << threadIdx.x % 32) - 1;
  i64 place = totals[blockIdx.x] + before_warp(__reduce_add_sync(ALL_LANES, __popc(selected)));
#pragma unroll
  for (int i = 0; i < ROUNDS; i++) {
    const u32 lanes = __ballot_sync(ALL_LANES, selected >> i & 1);
    if (selected >> i & 1) {
      const i64 item = first_of_warp() + 32 * i, at = place + __popc(lanes & below);
      items[at] = item;
      if (copies) copies[at] = __ldg((const int*)flags.data + item);
    }
    place += __popc(lanes);
  }
}

// Puts the length of each list that is taken where its end will be. With no offsets, the index
// holds the lengths. The totals are right even if the target is too narrow for them.
extern "C" __global__ void __launch_bounds__(THREADS)
    measure_lists(i64 count, ColumnDescriptor index, i64 missing, Offsets source, Offsets target, i64* totals) {
  i64 sum = 0;
  with_offsets(source, [&](const auto* offsets) {
#pragma unroll 4
    for (int i = 0; i < ROUNDS; i++) {
      const i64 item = first_of_warp() + 32 * i;
      if (item >= count) continue;
      i64 row = row_at(index, item);
      if (row < 0) row = missing;
      const i64 length = !offsets ? row : row < 0 ? 0 : __ldg(offsets + row + 1) - __ldg(offsets + row);
      store_offset(target, item + 1, length);
      sum += length;
    }
  });
  store_total(sum, totals);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    sum_lengths(i64 count, const i64* totals, Offsets target) {
  const i64 first = first_of_warp();
  i64 ends[ROUNDS], sum = 0;
  with_offsets(target, [&](const auto* lengths) {
#pragma unroll
    for (int i = 0; i < ROUNDS; i++) ends[i] = first + 32 * i < count ? lengths[first + 32 * i + 1] : 0;
  });
#pragma unroll
  for (int i = 0; i < ROUNDS; i++) {
    ends[i] = sum + warp_inclusive_sum(ends[i]);
    sum = __shfl_sync(ALL_LANES, ends[i], 31);
  }
  sum = totals[blockIdx.x] + before_warp(sum);
#pragma unroll
  for (int i = 0; i < ROUNDS; i++)
    if (first + 32 * i < count) store_offset(target, first + 32 * i + 1, sum + ends[i]);
  if (first == 0) store_offset(target, 0, 0);
}

// Copies the elements of the lists that are taken, with 2^lane_bits threads to a list.
extern "C" __global__ void __launch_bounds__(THREADS)
    copy_lists(i64 count, ColumnDescriptor index, i64 missing, Offsets offsets, Offsets taken, BufferMove move,
               i64 lane_bits) {
  const i64 item = thread_number() >> lane_bits, lanes = i64(1) << lane_bits;
  if (item >= count) return;
  const i64 start = offset_at(taken, item), length = offset_at(taken, item + 1) - start, row = row_at(index, item);
  if (!length) return;
  const i64 from = offset_at(offsets, row < 0 ? missing : row);
  with_word(move.width, [&](auto zero) {
    const auto* __restrict__ source = (const decltype(zero)*)move.source + from;
    auto* __restrict__ target = (decltype(zero)*)move.target + start;
#pragma unroll 4
    for (i64 i = thread_number() & lanes - 1; i < length; i += lanes) target[i] = source[i];
  });
}

// Locates `count` elements of the taken lists from `first` on: the place of each in the source, and
// if `items` is given its list.
extern "C" __global__ void __launch_bounds__(THREADS)
    list_elements(i64 count, i64 first, ColumnDescriptor index, i64 missing, Offsets offsets, Offsets taken,
                  i64 list_count, i64* places, int* items) {
  auto search = [&](i64 element, i64 low, i64 high) {
    while (high - low > 1) {
      const i64 middle = (low + high) / 2;
      if (offset_at(taken, middle) <= element) low = middle;
      else high = middle;
    }
    return low;
  };
  __shared__ i64 bounds[2];
  const i64 start = i64(blockIdx.x) * TILE, end = min(start + TILE, count);
  if (threadIdx.x < 2) bounds[threadIdx.x] = search(first + (threadIdx.x ? end - 1 : start), 0, list_count);
  __syncthreads();
  for (i64 i = start + threadIdx.x; i < end; i += THREADS) {
    const i64 item = search(first + i, bounds[0], bounds[1] + 1), row = row_at(index, item);
    places[i] = offset_at(offsets, row < 0 ? missing : row) + first + i - offset_at(taken, item);
    if (items) items[i] = item;
  }
}
