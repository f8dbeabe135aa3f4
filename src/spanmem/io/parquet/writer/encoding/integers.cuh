// Parquet's encodings of integers: the hybrid of runs and bit-packing, and DELTA_BINARY_PACKED.
//
// A block encodes a tile at a time. Each thread takes a group of eight values, which packs into whole bytes.
#pragma once
#include "values.cuh"

constexpr int GROUP_VALUES = TILE_VALUES / THREADS;
constexpr int DELTA_BLOCK_VALUES = 128, MINIBLOCKS = 4;
constexpr int DELTA_BLOCK_LANES = DELTA_BLOCK_VALUES / GROUP_VALUES, MINIBLOCK_LANES = DELTA_BLOCK_LANES / MINIBLOCKS;

__device__ __forceinline__ u64 zigzag(i64 value) { return u64(value) << 1 ^ value >> 63; }

__device__ __forceinline__ int varint_bytes(u64 value) { return (70 - __clzll(value | 1)) / 7; }

// Returns the address after a varint, which only a thread that `writes` stores.
__device__ __noinline__ u8* put_varint(u8* at, u64 value, bool writes) {
  const int nbytes = varint_bytes(value);
  for (int i = 0; writes && i < nbytes; i++) at[i] = value >> 7 * i & 127 | (i + 1 < nbytes) << 7;
  return at + nbytes;
}

// Packs a group into `bits` bytes.
__device__ __forceinline__ void put_group(u8* at, const u32 (&group)[GROUP_VALUES], int bits) {
  u64 pending = 0;
  int pending_bits = 0;
#pragma unroll
  for (int i = 0; i < GROUP_VALUES; i++) {
    pending |= u64(group[i]) << pending_bits;
#pragma unroll 1
    for (pending_bits += bits; pending_bits >= 8; pending_bits -= 8, pending >>= 8) *at++ = pending;
  }
}

__device__ __forceinline__ u8* put_repeated_run(u8* at, int count, u32 value, int bits, bool writes) {
  const int value_bytes = (bits + 7) / 8;
  at = put_varint(at, u64(count) << 1, writes);
  if (writes) put_little_endian(at, value, value_bytes);
  return at + value_bytes;
}

// Says whether a tile is better as a repeated run for each change of value, than as one bit-packed run.
__device__ __forceinline__ bool has_long_runs(int tile_values, int run_count, int bits) {
  const int run_bytes = 2 + (bits + 7) / 8, packed_bytes = tile_values * bits / 8;
  return run_count == 1 || (run_count <= MAX_TILE_RUNS && 2 * run_count * run_bytes <= packed_bytes);
}

// Writes the `count` values that `load` gives, in the hybrid encoding.
template <typename Load>
__device__ __forceinline__ u8* put_runs(u8* at, int count, int bits, Load load) {
  static_assert(MAX_TILE_RUNS <= THREADS, "a thread writes one run");
  __shared__ int run_starts[MAX_TILE_RUNS];
  for (int tile = 0; tile < count; tile += TILE_VALUES) {
    const int end = min(tile + TILE_VALUES, count), first = tile + GROUP_VALUES * threadIdx.x;
    u32 group[GROUP_VALUES];
    u32 previous = first > tile && first < end ? load(first - 1) : NONE;
    u32 own_starts = 0;  // a bit for each value of the group that begins a run
#pragma unroll
    for (int i = 0; i < GROUP_VALUES; i++) {
      group[i] = first + i < end ? load(first + i) : 0;
      own_starts |= (first + i < end && group[i] != previous) << i;
      previous = group[i];
    }
    const BlockSums runs = block_sums(__popc(own_starts));
    const int run_count = runs.total;

    if (!has_long_runs(end - tile, run_count, bits)) {
      const int groups = (end - tile + GROUP_VALUES - 1) / GROUP_VALUES;
      at = put_varint(at, groups << 1 | 1, threadIdx.x == 0);
      if (threadIdx.x < groups) put_group(at + threadIdx.x * bits, group, bits);
      at += groups * bits;
      continue;
    }
    for (int run = runs.before; own_starts; own_starts &= own_starts - 1)
      run_starts[run++] = first + __ffs(own_starts) - 1;
    __syncthreads();
    const bool has_run = threadIdx.x < run_count;
    const int start = has_run ? run_starts[threadIdx.x] : tile;
    const int length = (threadIdx.x + 1 < run_count ? run_starts[threadIdx.x + 1] : end) - start;
    const BlockSums bytes = block_sums(has_run ? varint_bytes(length << 1) + (bits + 7) / 8 : 0);
    put_repeated_run(at + bytes.before, length, load(start), bits, has_run);
    at += bytes.total;
  }
  return at;
}

// Writes a data page's levels of one kind, after their length. Without `levels`, all are `max_level`.
__device__ __noinline__ u8* put_levels(u8* at, const OutputPage& page, const u8* levels, int max_level) {
  if (!max_level) return at;
  const int bits = 32 - __clz(max_level);
  u8* end = levels ? put_runs(at + 4, page.level_count, bits, [&](int i) { return levels[page.first_level + i]; })
                   : put_repeated_run(at + 4, page.level_count, max_level, bits, threadIdx.x == 0);
  if (threadIdx.x == 0) put_little_endian(at, end - at - 4, 4);
  return end;
}

// One thread's share of a tile of deltas.
struct DeltaGroup {
  u32 deltas[GROUP_VALUES];  // less the block's least
  int least;
  int bits;          // of the miniblock
  int header_bytes;  // of the block, for its first thread
  int zero_deltas;
  bool is_too_wide;
};

// Loads the deltas that lead to the values from `first` on. All of a warp calls it.
__device__ __forceinline__ DeltaGroup load_deltas(const OutputChunk& chunk, const OutputPage& page, int first) {
  const int count = page.value_count - first;
  DeltaGroup group{.least = 1 << MAX_DELTA_BITS};
  u64 previous = count > 0 ? word_of(chunk, item_of(page, first - 1)) : 0;
#pragma unroll
  for (int i = 0; i < GROUP_VALUES; i++) {
    if (i >= count) continue;
    const u64 word = word_of(chunk, item_of(page, first + i));
    group.is_too_wide |= zigzag(word - previous) >> MAX_DELTA_BITS > 1;
    group.zero_deltas += word == previous;
    group.deltas[i] = word - previous;
    group.least = min(group.least, int(group.deltas[i]));
    previous = word;
  }
  for (int distance = 1; distance < DELTA_BLOCK_LANES; distance *= 2)
    group.least = min(group.least, __shfl_xor_sync(ALL_LANES, group.least, distance));

  u32 used_bits = 0;
#pragma unroll
  for (int i = 0; i < GROUP_VALUES; i++) {
    if (i < count) group.deltas[i] -= group.least;
    used_bits |= group.deltas[i];
  }
  for (int distance = 1; distance < MINIBLOCK_LANES; distance *= 2)
    used_bits |= __shfl_xor_sync(ALL_LANES, used_bits, distance);
  group.bits = 32 - __clz(used_bits);
  group.is_too_wide |= group.bits > MAX_DELTA_BITS;
  if (count > 0 && threadIdx.x % DELTA_BLOCK_LANES == 0)
    group.header_bytes = varint_bytes(zigzag(group.least)) + MINIBLOCKS;
  return group;
}

// Returns the bytes of a page's blocks of deltas, or NONE if some are too wide. It also counts those that are zero.
__device__ __forceinline__ i64 measure_deltas(const OutputChunk& chunk, const OutputPage& page, i64& zero_deltas) {
  i64 own_bytes = 0, own_zeros = 0;
  bool is_too_wide = false;
  for (int tile = 1; tile < page.value_count; tile += TILE_VALUES) {
    const DeltaGroup group = load_deltas(chunk, page, tile + GROUP_VALUES * threadIdx.x);
    own_bytes += group.header_bytes + group.bits;
    own_zeros += group.zero_deltas;
    is_too_wide |= group.is_too_wide;
  }
  const i64 nbytes = block_sums(own_bytes).total;
  zero_deltas = block_sums(own_zeros).total;
  return __syncthreads_or(is_too_wide) ? NONE : nbytes;
}

__device__ __forceinline__ u8* put_deltas(const OutputChunk& chunk, const OutputPage& page, u8* at) {
  const i64 first_word = page.value_count ? word_of(chunk, item_of(page, 0)) : 0;
  at = put_varint(at, DELTA_BLOCK_VALUES, threadIdx.x == 0);
  at = put_varint(at, MINIBLOCKS, threadIdx.x == 0);
  at = put_varint(at, page.value_count, threadIdx.x == 0);
  at = put_varint(at, zigzag(chunk.size == 4 ? int(first_word) : first_word), threadIdx.x == 0);

  const int lane_in_block = threadIdx.x % DELTA_BLOCK_LANES;
  for (int tile = 1; tile < page.value_count; tile += TILE_VALUES) {
    const int first = tile + GROUP_VALUES * threadIdx.x;
    const DeltaGroup group = load_deltas(chunk, page, first);
    const BlockSums bytes = block_sums(group.header_bytes + group.bits);
    u8* own = at + bytes.before;
    at += bytes.total;

    // A block is its least delta, a byte for each miniblock's width, and then the miniblocks.
    u8* widths = put_varint(own, zigzag(group.least), group.header_bytes > 0);
    widths = (u8*)__shfl_sync(ALL_LANES, u64(widths), threadIdx.x % 32 - lane_in_block);
    const bool block_has_values = first - GROUP_VALUES * lane_in_block < page.value_count;
    if (block_has_values && lane_in_block % MINIBLOCK_LANES == 0) widths[lane_in_block / MINIBLOCK_LANES] = group.bits;
    put_group(own + group.header_bytes, group.deltas, group.bits);
  }
  return at;
}
