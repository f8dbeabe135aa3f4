// A stable sort of one tile of items by slot, in shared memory.
#pragma once
#include "../../../device/kernels/words.cuh"

// An Extent counts the items of any level of the batch; differences of them may wrap.
#ifdef WIDE_COUNTS
typedef u64 Extent;
typedef u16 Slot;
#else
typedef u32 Extent;
typedef u8 Slot;
#endif

constexpr int THREADS = 512, WARPS = THREADS / 32, ITEMS = 8, TILE = THREADS * ITEMS;
constexpr int MAX_SLOTS = 1024;

__device__ __forceinline__ int items_in_tile(i64 count) {
  return int(min(i64(TILE), count - i64(blockIdx.x) * TILE));
}

__device__ __forceinline__ u32 slot_of(u32 entry) { return entry / TILE; }
__device__ __forceinline__ u32 item_of(u32 entry) { return entry % TILE; }

struct SortedTile {
  u32* entries;  // for each sorted position, slot * TILE + item
  Extent* shift;  // for each slot, what turns a sorted position into a row of the slot's piece
  u16* starts;   // for each slot, its first sorted position
  u8* rest;      // the shared memory after these, which sort() uses too
  int padded;

  __device__ SortedTile(u8* shared, int slot_count) : padded((slot_count + 7) & -8) {
    entries = (u32*)shared;
    shift = (Extent*)(entries + TILE);
    starts = (u16*)(shift + padded);
    rest = (u8*)(starts + padded);
  }

  // `before` holds, for each slot, its items in earlier tiles. Ends with a barrier.
  __device__ __forceinline__ void sort(const Slot* slots, int count, int slot_count,
                                       const Extent* before) {
    __shared__ u32 warp_sums[WARPS];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int first = warp * 32 * ITEMS + lane;
    u32 found[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; i++) found[i] = first + 32 * i < count ? slots[first + 32 * i] : 0;
    const int pair = 2 * threadIdx.x;
    const Extent low = pair < slot_count ? before[pair] : 0;
    const Extent high = pair + 1 < slot_count ? before[pair + 1] : 0;

    // Each warp ranks its own run of items, 32 at a time, with a counter for each slot.
    u16* counters = (u16*)rest + warp * padded;
    for (int s = lane; s < padded / 2; s += 32) ((u32*)counters)[s] = 0;
    __syncwarp();
    const int bits = 32 - __clz(slot_count - 1);
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      const u32 slot = found[i];
      u32 same = __ballot_sync(ALL_LANES, first + 32 * i < count);
      for (int bit = 0; bit < bits; bit++) {
        const bool set = slot >> bit & 1;
        const u32 others = __ballot_sync(ALL_LANES, set);
        same &= set ? others : ~others;
      }
      const u32 rank = counters[slot] + __popc(same & ((1u << lane) - 1));
      __syncwarp();
      if (same >> lane == 1) counters[slot] = rank + 1;
      __syncwarp();
      found[i] = slot * TILE + rank % TILE;
    }
    __syncthreads();

    // Sum over warps and then over slots. A thread takes two slots, in the halves of one word.
    u32 both = 0;
    if (pair < padded) {
#pragma unroll
      for (int w = 0; w < WARPS; w++) {
        u32* cell = (u32*)rest + w * (padded / 2) + threadIdx.x;
        const u32 own = *cell;
        *cell = both;
        both += own;
      }
    }
    const u32 start = block_exclusive_sum((both & 0xffff) + (both >> 16), warp_sums);
    if (pair < padded) {
      const u32 next = start + (both & 0xffff);
      starts[pair] = start;
      starts[pair + 1] = next;
      shift[pair] = low - start;
      shift[pair + 1] = high - next;
    }
    __syncthreads();

#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      const u32 slot = slot_of(found[i]), item = first + 32 * i;
      if (item < count)
        entries[starts[slot] + counters[slot] + item_of(found[i])] = slot * TILE + item;
    }
    __syncthreads();
  }

  // Gives the sorted position that the thread at `position` writes. Each slot's run is rotated, so
  // that a warp's rows begin at a multiple of 4 in their piece, and it stores whole sectors.
  __device__ __forceinline__ int aligned(int position, int count, int slot_count) const {
    const u32 slot = slot_of(entries[position]);
    const int start = starts[slot], end = slot + 1 < slot_count ? starts[slot + 1] : count;
    int turn = -u32(shift[slot]) % 4;
    if (turn >= end - start) turn = 0;
    return position + turn - (position + turn < end ? 0 : end - start);
  }
};
