// Stable hash partition into packed pieces.
//
// For each level: give every item a slot, tally each tile of 4,096 items by slot, and scan the
// tallies down the tiles. Then lay the pieces out. Then each block sorts its tile once, and moves
// every column buffer through that order, so that its writes are runs.
//
// layout.py says what levels and column buffers are, and levels.py what leaves are. In the kernels'
// arguments, `row` is the number of tallies that a tile has.
#include "../hash/keys.cuh"
#include "../offsets.cuh"
#include "stores.cuh"
#include "tile.cuh"

// What a tally counts: the elements of these lists, or with no offsets the items themselves.
struct TallySource { Offsets offsets; i64 level; };
struct ColumnBuffer { i64 level, width, is_offsets; };
// As much of a tile of one column buffer as fits a stage of shared memory.
struct CopyPass { const u8* source; i64 width, buffer, first; };
// The offsets of one list column, and which LeafBuffers hold its elements.
struct ListBuffer { Offsets offsets; i64 buffer, first_leaf, leaf_count, lane_bits; };
// A column buffer of list elements that has no lists inside it.
struct LeafBuffer { const u8* source; i64 width, buffer; };

constexpr int STAGE_BYTES = 32768, SCAN_COLUMNS = 8;

extern "C" __global__ void upload(const u64* source, i64 count, u64* target) {
  const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) target[i] = source[i];
}

// Hashes each row to its slot, as PartitionRoute describes, and tallies the rows of each tile.
extern "C" __global__ void __launch_bounds__(THREADS, 3)
    assign_slots(Slot* slots, i64 count, i64 slot_count, Extent* tallies, i64 row, const ColumnDescriptor* keys,
                 i64 key_count, i64 partitions, i64 first_partition, i64 step, const u16* lookup,
                 u64 seed) {
  __shared__ u32 found[MAX_SLOTS];
  for (int s = threadIdx.x; s < slot_count; s += THREADS) found[s] = 0;
  __syncthreads();
  // Last tile first, so that the keys which are moved first are still in L2.
  const i64 tile = gridDim.x - 1 - blockIdx.x, first = tile * TILE + threadIdx.x;
  hash_rows<ITEMS>(keys, key_count, seed, first, THREADS, count, [&](i64 item, u64 hash) {
    u32 slot = __umulhi(u32(hash >> 32), u32(partitions)) - u32(first_partition);
    if (!partitions) slot = ((const int*)keys->data)[item];
    if (lookup) slot = __ldg(lookup + slot);
    else if (step > 1) slot /= u32(step);
    slots[item] = slot;
    atomicAdd(found + slot, 1);
  });
  __syncthreads();
  for (int s = threadIdx.x; s < slot_count; s += THREADS) tallies[tile * row + s] = found[s];
}

// Gives each element of a list the slot of that list.
extern "C" __global__ void inherit_slots(Slot* slots, i64 count, Offsets offsets,
                                         const Slot* parents, i64 parent_count) {
  const i64 item = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (item >= count) return;
  i64 low = 0, high = parent_count;
  while (high - low > 1) {
    const i64 middle = (low + high) / 2;
    if (offset_at(offsets, middle) <= item) low = middle;
    else high = middle;
  }
  slots[item] = parents[low];
}

// Counts by slot, for one tile and one TallySource in each block.
extern "C" __global__ void __launch_bounds__(THREADS)
    tally(const Slot* __restrict__ slots, i64 count, i64 slot_count, Extent* tallies, i64 row,
          const TallySource* sources, i64 first_source) {
  __shared__ Extent found[MAX_SLOTS];
  for (int s = threadIdx.x; s < slot_count; s += THREADS) found[s] = 0;
  const int source = first_source + blockIdx.y;
  u32 slot[ITEMS];
  Extent weight[ITEMS];
  with_offsets(sources[source].offsets, [&](const auto* offsets) {
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      const i64 item = i64(blockIdx.x) * TILE + i * THREADS + threadIdx.x, at = min(item, count - 1);
      slot[i] = slots[at];
      const Extent elements = offsets ? __ldg(offsets + at + 1) - __ldg(offsets + at) : 1;
      weight[i] = item < count ? elements : 0;
    }
  });
  __syncthreads();
#pragma unroll
  for (int i = 0; i < ITEMS; i++)
    if (weight[i]) atomicAdd(found + slot[i], weight[i]);
  __syncthreads();
  for (int s = threadIdx.x; s < slot_count; s += THREADS)
    tallies[blockIdx.x * row + source * slot_count + s] = found[s];
}

// Turns each tile's tallies into the sums over the tiles before it. A block takes a few columns,
// and cuts them into runs of tiles.
extern "C" __global__ void __launch_bounds__(1024)
    scan_tallies(Extent* tallies, i64 tiles, i64 row, i64 slot_count, const TallySource* sources,
                 i64* totals) {
  constexpr int RUNS = 1024 / SCAN_COLUMNS, BURST = 16;
  __shared__ Extent run_sums[RUNS][SCAN_COLUMNS];
  const int lane = threadIdx.x % SCAN_COLUMNS, run = threadIdx.x / SCAN_COLUMNS;
  const i64 column = i64(blockIdx.x) * SCAN_COLUMNS + lane, length = (tiles + RUNS - 1) / RUNS;
  const i64 first = run * length, end = column < row ? min(first + length, tiles) : 0;
  Extent own[BURST], sum = 0;
  auto load = [&](i64 tile) {
#pragma unroll
    for (int i = 0; i < BURST; i++) own[i] = tile + i < end ? tallies[(tile + i) * row + column] : 0;
  };
  for (i64 tile = first; tile < end; tile += BURST) {
    load(tile);
#pragma unroll
    for (int i = 0; i < BURST; i++) sum += own[i];
  }
  run_sums[run][lane] = sum;
  __syncthreads();
  sum = 0;
  for (int r = 0; r < run; r++) sum += run_sums[r][lane];
  for (i64 tile = first; tile < end; tile += BURST) {
    load(tile);
#pragma unroll
    for (int i = 0; i < BURST; i++) {
      if (tile + i < end) tallies[(tile + i) * row + column] = sum;
      sum += own[i];
    }
  }
  if (run == RUNS - 1 && column < row)
    totals[sources[column / slot_count].level * slot_count + column % slot_count] = sum;
}

// Finds the address of each column buffer of each piece, with a thread a slot. This must agree with
// `piece_bounds` and `PhysicalLayout.pack`.
extern "C" __global__ void __launch_bounds__(MAX_SLOTS)
    lay_out(const ColumnBuffer* __restrict__ buffers, i64 buffer_count, i64 level_count, i64 slot_count,
            const i64* __restrict__ totals, u8* output, u8** targets, i64* totals_on_host) {
  __shared__ i64 warp_sums[32];
  const int slot = threadIdx.x;
  const bool has_rows = slot < slot_count && totals[slot];
  auto padded_size = [&](const ColumnBuffer& buffer) {
    return ((totals[buffer.level * slot_count + slot] + buffer.is_offsets) * buffer.width + 31) & -32;
  };
  i64 size = 0;
  for (int s = 0; has_rows && s < buffer_count; s++) size += padded_size(buffers[s]);
  u8* target = output + block_exclusive_sum(has_rows ? (max(size, 1ll) + 255) & -256 : 0, warp_sums);
  for (int s = 0; has_rows && s < buffer_count; s++) {
    targets[s * slot_count + slot] = target;
    if (buffers[s].is_offsets) store_offset({.data = target, .width = buffers[s].width}, 0, 0);
    target += padded_size(buffers[s]);
  }
  for (i64 i = slot; i < level_count * slot_count; i += MAX_SLOTS) totals_on_host[i] = totals[i];
}

// Starts copying a pass into shared memory in aligned 16-byte words, so the values begin there at
// their source's offset in such a word. The last word is read only as far as the values go.
__device__ __forceinline__ void start_loading(const CopyPass& pass, int count, u8* stage) {
  const u8* source = pass.source + (i64(blockIdx.x) * TILE + pass.first) * pass.width;
  const int skew = u64(source) % 16, wanted = min(int((count - pass.first) * pass.width), STAGE_BYTES);
  const int end = wanted > 0 ? skew + wanted : 0;
  for (int at = 16 * threadIdx.x; at < end; at += 16 * THREADS)
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(
                     u32(__cvta_generic_to_shared(stage + at))),
                 "l"(source - skew + at), "r"(min(end - at, 16))
                 : "memory");
}

// Moves a level's masks and values. A block takes one tile through all passes.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    move_values(const Slot* slots, i64 total, i64 slot_count, const Extent* tallies, i64 row,
                const u64* __restrict__ targets, const CopyPass* __restrict__ passes, i64 pass_count) {
  extern __shared__ __align__(16) u8 shared[];
  constexpr int STAGE = STAGE_BYTES + 16;
  const int count = items_in_tile(total);

  // The sort runs in the second stage's memory while the first stage loads.
  start_loading(passes[0], count, shared);
  SortedTile tile(shared + STAGE, slot_count);
  tile.sort(slots + i64(blockIdx.x) * TILE, count, slot_count, tallies + blockIdx.x * row);
  u32 entries[ITEMS];
  Extent rows[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    const int own = i * THREADS + threadIdx.x;
    const int position = own < count ? tile.aligned(own, count, slot_count) : 0;
    entries[i] = tile.entries[position];
    rows[i] = tile.shift[slot_of(entries[i])] + position;
  }

  for (int p = 0; p < pass_count; p++) {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
    if (p + 1 < pass_count) start_loading(passes[p + 1], count, shared + (p + 1) % 2 * STAGE);
    const u8* stage = shared + p % 2 * STAGE + u64(passes[p].source) % 16;
    const u64* buffer = targets + passes[p].buffer * slot_count;
    const u32 first = passes[p].first;
    with_word(passes[p].width, [&](auto word) {
      typedef decltype(word) Word;
#pragma unroll
      for (int i = 0; i < ITEMS; i++) {
        const u32 item = item_of(entries[i]) - first;
        if (i * THREADS + threadIdx.x < count && item < STAGE_BYTES / sizeof(Word)) {
          store_lingering((Word*)buffer[slot_of(entries[i])] + rows[i], ((const Word*)stage)[item]);
        }
      }
    });
  }
}

// Writes each list's offsets, and copies the elements of those with no lists inside. The blocks of
// one tile share the copying.
extern "C" __global__ void __launch_bounds__(THREADS, 3)
    move_lists(const Slot* slots, i64 total, i64 slot_count, const Extent* tallies, i64 row,
               const u64* __restrict__ targets, const ListBuffer* __restrict__ lists, i64 list_count,
               const LeafBuffer* __restrict__ leaves) {
  extern __shared__ __align__(16) u8 shared[];
  __shared__ Extent warp_sums[WARPS];
  const int count = items_in_tile(total);
  SortedTile tile(shared, slot_count);
  tallies += blockIdx.x * row;
  tile.sort(slots + i64(blockIdx.x) * TILE, count, slot_count, tallies);
  Extent* starts = (Extent*)tile.rest;  // for each item, its first element in the source
  Extent* sums = starts + TILE + 4;     // for each sorted position, the elements before it
  Extent* shift = sums + TILE + 4;      // for each slot, what turns such a sum into an offset

  for (int l = 0; l < list_count; l++) {
    const ListBuffer list = lists[l];
    with_offsets(list.offsets, [&](const auto* all_offsets) {
      const auto* offsets = all_offsets + i64(blockIdx.x) * TILE;
#pragma unroll
      for (int i = 0; i < ITEMS; i++)
        starts[i * THREADS + threadIdx.x] = __ldg(offsets + min(i * THREADS + int(threadIdx.x), count));
      if (threadIdx.x == 0) starts[TILE] = offsets[count];
    });
    __syncthreads();

    // The copy reads elements out of order, so fetch them into L2 in order first.
    if (list.leaf_count && gridDim.y == 1) {
      const LeafBuffer leaf = leaves[list.first_leaf + list.leaf_count - 1];
      const i64 end = starts[TILE] * leaf.width;
      for (i64 at = starts[0] * leaf.width + 128 * threadIdx.x; at < end; at += 128 * THREADS)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(leaf.source + at));
    }

    Extent lengths[ITEMS], sum = 0;
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      const u32 item = item_of(tile.entries[threadIdx.x * ITEMS + i]);
      lengths[i] = threadIdx.x * ITEMS + i < count ? starts[item + 1] - starts[item] : 0;
      sum += lengths[i];
    }
    sum = block_exclusive_sum(sum, warp_sums);
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      sums[threadIdx.x * ITEMS + i] = sum;
      sum += lengths[i];
    }
    if (threadIdx.x == THREADS - 1) sums[TILE] = sum;
    __syncthreads();
    for (int s = threadIdx.x; s < slot_count; s += THREADS)
      shift[s] = tallies[(1 + l) * slot_count + s] - sums[tile.starts[s]];
    __syncthreads();

    if (blockIdx.y == 0) {
#pragma unroll 4
      for (int position = threadIdx.x; position < count; position += THREADS) {
        const u32 slot = slot_of(tile.entries[position]);
        const u64 target = targets[list.buffer * slot_count + slot];
        const Extent item = tile.shift[slot] + position, end = shift[slot] + sums[position + 1];
        if (list.offsets.width == 4) store_lingering((u32*)target + item + 1, u32(end));
        else store_lingering((u64*)target + item + 1, u64(end));
      }
    }

    // A few lanes copy each list together, four elements a lane at a time.
    const int lanes = 1 << list.lane_bits, lane = threadIdx.x & (lanes - 1);
    const int lane_groups = THREADS >> list.lane_bits;
    const int first = (threadIdx.x >> list.lane_bits) + blockIdx.y * lane_groups;
    for (int f = 0; f < list.leaf_count; f++) {
      const LeafBuffer leaf = leaves[list.first_leaf + f];
      const u64* buffer = targets + leaf.buffer * slot_count;
      with_word(leaf.width, [&](auto word) {
        typedef decltype(word) Word;
        constexpr int BURST = sizeof(Word) > 4 ? 1 : 4;
        for (int position = first; position < count; position += lane_groups * gridDim.y) {
          const u32 entry = tile.entries[position], slot = slot_of(entry);
          const Extent length = sums[position + 1] - sums[position];
          const Word* source = (const Word*)leaf.source + starts[item_of(entry)];
          Word* target = (Word*)buffer[slot] + Extent(shift[slot] + sums[position]);
          __builtin_assume(__isGlobal(source));
          __builtin_assume(__isGlobal(target));
          for (Extent at = lane; at < length; at += BURST * lanes) {
            Word words[BURST];
#pragma unroll
            for (int i = 0; i < BURST; i++)
              if (at + i * lanes < length) words[i] = source[at + i * lanes];
#pragma unroll
            for (int i = 0; i < BURST; i++)
              if (at + i * lanes < length) target[at + i * lanes] = words[i];
          }
        }
      });
    }
    __syncthreads();
  }
}
