// Decodes a page's repetition and definition levels, and makes null masks and list offsets from them.
#pragma once
#include "integers.cuh"

// What a value's levels say of it. `row` and `slot` count from the page's first that is kept.
struct LevelItem {
  int definition;
  bool starts_row, takes_slot, is_present, is_kept;
  i64 row, slot, stored_index;
};

struct LevelTotals { i64 rows, present, kept_slots; };

// Calls `use(item)` for each value of a page whose levels have been expanded.
template <typename Use>
__device__ __forceinline__ LevelTotals for_each_level(const Page& page, const Leaf& leaf, Use use) {
  LevelTotals totals{};
  for (i64 base = 0; base < page.values; base += THREADS) {
    const i64 index = base + threadIdx.x;
    const bool exists = index < page.values;
    LevelItem item{.definition = exists && page.definitions ? page.definitions[index] : int(leaf.max_definition)};
    item.starts_row = exists && !(leaf.max_repetition && page.repetitions[index]);
    item.is_present = exists && item.definition == leaf.max_definition;
    item.takes_slot = item.definition >= leaf.slot_definition;

    // One sum counts the rows in its lower half, and the stored values in its upper.
    const BlockSums counts = block_sums(i64(item.is_present) << 32 | item.starts_row);
    const i64 row = totals.rows + u32(counts.before) + item.starts_row - 1;
    item.is_kept = exists && page.first_kept_row <= row && row < page.end_kept_row;
    const BlockSums slots = block_sums(!item.is_kept ? 0 : item.takes_slot ? 1 : leaf.list_size);
    item.row = row - max(page.first_kept_row, i64(0));
    item.slot = totals.kept_slots + slots.before;
    item.stored_index = totals.present + (counts.before >> 32);
    if (exists) use(item);
    totals.rows += u32(counts.total);
    totals.present += counts.total >> 32;
    totals.kept_slots += slots.total;
  }
  return totals;
}

__device__ __forceinline__ int bits_for(i64 max_level) { return 32 - __clz(u32(max_level)); }

// Returns a reader of a page's next stream of levels. In a V1 page, its length comes before it.
__device__ __forceinline__ ByteReader next_levels(ByteReader& levels, const Page& page, i64 v2_bytes, i64 max_level) {
  u32 nbytes = v2_bytes;
  if (page.kind == DATA_PAGE && max_level)
    for (int shift = 0; shift < 32; shift += 8) nbytes |= levels.byte() << shift;
  const u8* start = levels.at;
  levels.skip(nbytes);
  return {.at = start, .end = levels.at};
}

// Says whether a stream is one run that repeats `level` for all the values.
__device__ __forceinline__ bool is_one_run(ByteReader stream, i64 level, i64 count) {
  const u64 header = stream.varint();
  return header % 2 == 0 && header / 2 >= count && stream.byte() == level && stream.is_sound;
}

__device__ __forceinline__ bool expand_levels(ByteReader stream, int max_level, u32 count, u8* levels) {
  bool are_in_range = true;
  const bool are_there = for_each_hybrid(stream.at, stream.end - stream.at, bits_for(max_level), count,
                                         [&](u32 index, u32 level) {
                                           levels[index] = level;
                                           are_in_range &= level <= max_level;
                                         });
  return __syncthreads_and(are_there && are_in_range);
}

// Expands a data page's levels, and counts its rows, slots and values into the block's copy of it.
__device__ __forceinline__ bool measure_levels(Page& page, const Leaf& leaf) {
  const bool is_v1 = page.kind == DATA_PAGE;
  const u8* start = is_v1 ? page.data : page.stored_levels;
  const i64 max_bytes = is_v1 ? page.data_bytes : page.repetition_bytes + page.definition_bytes;
  ByteReader levels{.at = start, .end = start + max_bytes};
  const ByteReader repetitions = next_levels(levels, page, page.repetition_bytes, leaf.max_repetition);
  const ByteReader definitions = next_levels(levels, page, page.definition_bytes, leaf.max_definition);
  if (!levels.is_sound) return false;
  const bool has_no_nulls = !leaf.max_definition || is_one_run(definitions, leaf.max_definition, page.values);
  if (leaf.max_repetition && !expand_levels(repetitions, 1, page.values, page.repetitions)) return false;
  if (!has_no_nulls && !expand_levels(definitions, leaf.max_definition, page.values, page.definitions)) return false;
  __syncthreads();
  if (threadIdx.x == 0) {
    page.data_bytes -= is_v1 ? levels.at - start : 0;
    page.data = is_v1 ? levels.at : page.data;
    if (has_no_nulls) page.definitions = nullptr;
  }
  __syncthreads();

  LevelTotals totals{.rows = page.values, .present = page.values};
  u32 kept_present = 0, kept_definitions = 0;
  bool is_sound = true;
  if (has_no_nulls && !leaf.max_repetition) {
    totals.kept_slots = min(page.end_kept_row, page.values) - max(page.first_kept_row, i64(0));
    kept_present = threadIdx.x ? 0 : totals.kept_slots;
    kept_definitions = 1 << leaf.max_definition;
  } else {
    totals = for_each_level(page, leaf, [&](const LevelItem& item) {
      is_sound &= item.starts_row || item.takes_slot;
      kept_present += item.is_kept && item.is_present;
      kept_definitions |= item.is_kept << item.definition;
    });
  }
  kept_definitions = __reduce_or_sync(ALL_LANES, kept_definitions);
  if (threadIdx.x % 32 == 0) atomicOr((u32*)&page.kept_definitions, kept_definitions);
  const i64 all_kept_present = block_sums(kept_present).total;
  if (threadIdx.x == 0) {
    page.rows = totals.rows;
    page.continues_row = leaf.max_repetition && page.repetitions[0];
    page.present = totals.present;
    page.kept_present = all_kept_present;
    page.kept_slots = totals.kept_slots;
  }
  return __syncthreads_and(is_sound);
}

// Writes a page's part of its leaf's null masks and list offsets, and the slots of its stored values.
__device__ __forceinline__ Fault write_levels(const Page& page, const Leaf& leaf) {
  __shared__ NullMask masks[MAX_DEFINITION];
  if (threadIdx.x < leaf.mask_count) masks[threadIdx.x] = leaf.masks[threadIdx.x];
  if (threadIdx.x == 0 && leaf.list_offsets) leaf.list_offsets[leaf.rows] = leaf.slots;
  __syncthreads();
  Fault fault = NO_FAULT;
  for_each_level(page, leaf, [&](const LevelItem& item) {
    const i64 row = page.first_row + item.row, slot = page.first_slot + item.slot;
    if (item.is_present && page.slot_numbers) page.slot_numbers[item.stored_index] = item.is_kept ? slot : -1;
    if (!item.is_kept) return;
    for (int i = 0; i < leaf.mask_count; i++) {
      const NullMask& mask = masks[i];
      if (mask.is_in_list ? item.takes_slot : item.starts_row)
        mask.mask[mask.is_in_list ? slot : row] = item.definition >= mask.definition;
    }
    if (item.starts_row && leaf.list_offsets) leaf.list_offsets[row] = slot;
    if (item.starts_row && leaf.list_size && slot != row * leaf.list_size) fault = BAD_LIST_SIZE;
  });
  __syncthreads();
  return fault;
}
