// Gives each page of a batch its scratch space, and its place among the rows and slots of its leaf.
#pragma once
#include "../../compression/structs.cuh"
#include "structs.cuh"

// Returns the room for a part of the scratch space, with slack after it, and aligned.
__device__ __forceinline__ i64 padded(i64 nbytes) { return nbytes ? (nbytes + SLACK_BYTES + 15) & -16 : 0; }

// A V2 page begins with its levels, outside its compressed part.
__device__ __forceinline__ i64 level_bytes_of(const PageHeader& header) {
  return header.repetition_bytes + header.definition_bytes;
}

struct ScratchSizes { i64 data, repetitions, definitions, views; };

__device__ __forceinline__ ScratchSizes scratch_sizes_of(const PageHeader& header, const Leaf& leaf) {
  const i64 level_count = header.kind == DICTIONARY_PAGE ? 0 : header.values;
  const bool has_views = leaf.physical_type == BYTE_ARRAY && !(header.traits & HOLDS_CODES);
  const i64 views_a_value = header.encoding == DELTA_BYTE_ARRAY ? 2 : has_views;
  return {.data = header.is_compressed ? padded(max(header.plain_bytes - level_bytes_of(header), i64(1))) : 0,
          .repetitions = leaf.max_repetition ? padded(level_count) : 0,
          .definitions = leaf.max_definition ? padded(level_count) : 0,
          .views = padded(header.values * views_a_value * sizeof(View))};
}

// Takes the next `nbytes` of some scratch space. Returns null for none.
__device__ __forceinline__ u8* take_scratch(u8*& scratch, i64 nbytes) {
  scratch += nbytes;
  return nbytes ? scratch - nbytes : nullptr;
}

// Writes the rows of a range's pages in the batch's two tables.
__device__ __forceinline__ void describe_range(const PageRange range, StoredPage* stored_pages, Page* pages) {
  const Leaf leaf = *range.leaf;
  u8* scratch = range.scratch;
  for (i64 i = 0; i < range.page_count; i++) {
    const PageHeader header = range.headers[i];
    const ScratchSizes sizes = scratch_sizes_of(header, leaf);
    const u8* body = range.origin + header.position;
    const i64 level_bytes = level_bytes_of(header), data_bytes = header.plain_bytes - level_bytes;
    u8* target = take_scratch(scratch, sizes.data);
    stored_pages[range.first_page + i] = {.stored = body,
                                        .stored_bytes = header.stored_bytes,
                                        .level_bytes = level_bytes,
                                        .checksum = header.checksum,
                                        .codec = header.is_compressed ? range.codec : UNCOMPRESSED,
                                        .target = target,
                                        .target_bytes = data_bytes};
    pages[range.first_page + i] = {.leaf = range.leaf,
                                 .kind = PageType(header.kind),
                                 .encoding = Encoding(header.encoding),
                                 .values = header.values,
                                 .data = target ? target : body + level_bytes,
                                 .data_bytes = data_bytes,
                                 .stored_levels = body,
                                 .repetition_bytes = header.repetition_bytes,
                                 .definition_bytes = header.definition_bytes,
                                 .first_kept_row = range.first_kept_row,
                                 .end_kept_row = range.end_kept_row,
                                 .repetitions = take_scratch(scratch, sizes.repetitions),
                                 .definitions = take_scratch(scratch, sizes.definitions),
                                 .views = (View*)take_scratch(scratch, sizes.views),
                                 .traits = header.traits,
                                 .first_of_chunk = pages + range.first_page_of_chunk,
                                 .end_row = i == range.page_count - 1 ? range.end_row : -1,
                                 .present = header.kind == DICTIONARY_PAGE ? header.values : 0};
  }
}

// Returns the room for a measured page's slot numbers. It needs none if its values fill the slots in order.
__device__ __forceinline__ i64 slot_number_bytes(const Page& page) {
  const bool fills_slots = page.present == page.kept_present && page.present == page.kept_slots;
  return page.kind == DICTIONARY_PAGE || fills_slots ? 0 : padded(4 * page.present);
}

// Adds each thread's value to a total, and returns the total as it was before this thread's.
__device__ __forceinline__ i64 add_in_order(i64& total, i64 value) {
  const BlockSums sums = block_sums(value);
  total += sums.total;
  return total - sums.total + sums.before;
}

// Tells each measured page of a leaf where its output begins, and sums them into the block's copy of `totals`.
__device__ __forceinline__ void sum_leaf(LeafTotals& totals) {
  __shared__ u32 first_faulty, definitions, max_present;
  if (threadIdx.x == 0) first_faulty = ~0u, definitions = max_present = 0;
  i64 rows = 0, slots = 0, scratch_bytes = 0, text_bytes = 0, own_expanded_bytes = 0;
  for (i64 base = 0; base < totals.page_count; base += THREADS) {
    const i64 number = base + threadIdx.x;
    const bool exists = number < totals.page_count;
    Page& page = totals.pages[exists ? number : 0];
    const i64 kept_rows = max(min(page.rows, page.end_kept_row) - max(page.first_kept_row, i64(0)), i64(0));
    const i64 first_row = add_in_order(rows, exists * kept_rows);
    const i64 first_slot = add_in_order(slots, exists * page.kept_slots);
    const i64 own_scratch_bytes = slot_number_bytes(page) + padded(page.expanded_bytes);
    const i64 scratch_offset = add_in_order(scratch_bytes, exists * own_scratch_bytes);
    const i64 first_text_byte = add_in_order(text_bytes, exists * page.text_bytes);
    if (exists) {
      page.first_row = first_row;
      page.first_slot = first_slot;
      page.scratch_offset = scratch_offset;
      page.first_text_byte = first_text_byte;
      if (!page.fault && page.end_row >= 0 && first_row + kept_rows != page.end_row) page.fault = BAD_ROW_COUNT;
      if (page.fault) atomicMin(&first_faulty, u32(number));
      atomicOr(&definitions, u32(page.kept_definitions));
      if (page.kind != DICTIONARY_PAGE) atomicMax(&max_present, u32(page.present));
      own_expanded_bytes += page.expanded_bytes;
    }
  }
  const i64 expanded_bytes = block_sums(own_expanded_bytes).total;
  if (threadIdx.x) return;
  totals.fault = first_faulty == ~0u ? NO_FAULT : totals.pages[first_faulty].fault;
  totals.faulty_page = first_faulty;
  totals.slots = slots;
  totals.definitions = definitions;
  totals.max_present = max_present;
  totals.expanded_bytes = expanded_bytes;
  totals.scratch_bytes = scratch_bytes;
  totals.text_bytes = text_bytes;
}
