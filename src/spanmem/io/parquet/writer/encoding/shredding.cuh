// Cuts a leaf column into pages, and turns its masks and offsets into definition and repetition levels.
#pragma once
#include "values.cuh"

// Where a row begins. `level` leaves room for the most levels that the rows before it could have.
struct RowStart {
  i64 level, item, cost;
};

__device__ __noinline__ RowStart start_of_row(const OutputChunk& chunk, const PathStep* steps, i64 row) {
  i64 level = row, item = row;
  for (const PathStep* step = steps; step < steps + chunk.depth; step++) {
    if (!step->offsets) continue;
    item = load_offset(step->offsets, step->offset_width, item);
    level += item;
  }
  const bool has_own_text = chunk.kind == TEXT && !chunk.input_codes;
  const i64 text_bytes = has_own_text ? load_offset(chunk.values, chunk.width, item) : 0;
  return {.level = level, .item = item, .cost = level + item * chunk.item_cost + text_bytes};
}

// Page `number` begins with the first row that has `number` pages' worth of cost before it.
__device__ __noinline__ i64 first_row_of_page(const OutputChunk& chunk, const PathStep* steps, i64 number) {
  if (number == chunk.page_count) return chunk.rows;
  i64 low = 0, high = chunk.rows;
  while (low < high) {
    const i64 middle = (low + high) / 2;
    if (start_of_row(chunk, steps, middle).cost < number * chunk.page_cost) low = middle + 1;
    else high = middle;
  }
  return low;
}

struct RowCounts {
  u32 levels, values;
  bool has_forbidden_null;
};

// Walks one row depth first, and counts its levels and values. If `writes`, it stores them from these places on.
__device__ __noinline__ RowCounts shred_row(const OutputChunk& chunk, const PathStep* steps, i64 row, bool writes,
                                            i64 first_level, i64 first_value) {
  int items[MAX_DEPTH], ends[MAX_DEPTH];
  items[0] = row;
  ends[0] = row + 1;
  RowCounts counts{};
  int depth = 0, repetition = 0;
  while (depth >= 0) {
    const PathStep& step = steps[depth];
    const int item = items[depth];
    const bool is_null = step.mask && !step.mask[item];
    const bool is_leaf = depth == chunk.depth - 1;
    if (!is_null && !is_leaf) {
      items[depth + 1] = step.offsets ? load_offset(step.offsets, step.offset_width, item) : item;
      ends[depth + 1] = step.offsets ? load_offset(step.offsets, step.offset_width, item + 1) : item + 1;
      if (items[depth + 1] < ends[depth + 1]) {
        depth++;
        continue;
      }
    }

    // This is a value, a null or an empty list.
    const bool is_value = is_leaf && !is_null;
    if (writes) {
      chunk.definitions[first_level + counts.levels] = step.definition + (is_null ? 0 : step.is_nullable);
      if (chunk.repetitions) chunk.repetitions[first_level + counts.levels] = repetition;
      if (chunk.selection && is_value) chunk.selection[first_value + counts.values] = item;
    }
    counts.levels++;
    counts.values += is_value;
    counts.has_forbidden_null |= is_null && !step.is_nullable;
    while (depth >= 0 && ++items[depth] == ends[depth]) depth--;
    if (depth >= 0) repetition = steps[depth].repetition;
  }
  return counts;
}

// Shreds some rows, a thread each, and gives every thread their totals.
__device__ __forceinline__ RowCounts shred_rows(const OutputChunk& chunk, const PathStep* steps, i64 first_row,
                                                i64 end_row, RowStart start) {
  RowCounts totals{};
  for (i64 tile = first_row; tile < end_row; tile += THREADS) {
    const i64 row = tile + threadIdx.x;
    const RowCounts own = row < end_row ? shred_row(chunk, steps, row, false, 0, 0) : RowCounts{};
    const BlockSums levels = block_sums(own.levels), values = block_sums(own.values);
    const i64 level = start.level + totals.levels + levels.before, value = start.item + totals.values + values.before;
    if (row < end_row) shred_row(chunk, steps, row, true, level, value);
    totals.levels += levels.total;
    totals.values += values.total;
    totals.has_forbidden_null |= own.has_forbidden_null;
  }
  totals.has_forbidden_null = __syncthreads_or(totals.has_forbidden_null);
  return totals;
}
