// The tables that the encoding kernels read and fill. structs.py explains each field and constant.
#pragma once
#include "../../../../device/kernels/words.cuh"

enum ValueKind { BOOLEAN_VALUE, SIGNED, UNSIGNED, FLOATING, WIDE_DECIMAL, TEXT, FIXED_TEXT };

constexpr int MAX_DEPTH = 8;
constexpr i64 MAX_DICTIONARY_BYTES = 1 << 20;
constexpr int FEW_ENTRIES = 256;
constexpr int MAX_EXTREME_BYTES = 4096;
constexpr int TILE_VALUES = 2048;
constexpr int MAX_TILE_RUNS = 256;
constexpr int MAX_DELTA_BITS = 28;
constexpr int NONE = -1;

constexpr int THREADS = 256;

struct PathStep {
  const u8* mask;
  const u8* offsets;
  i64 offset_width, is_nullable, definition, repetition;
};

struct OutputChunk {
  i64 rows;
  const PathStep* steps;
  i64 depth, max_definition, max_repetition, kind, size;
  const u8* values;
  i64 width;
  const u8 *text, *text_end, *input_codes;
  i64 input_code_width, item_cost, page_cost, page_count, max_entries;
  u8 *definitions, *repetitions;
  int* selection;
  u64* counters;
  int* slots;
  i64* keys;
  int *entries, *codes;
  i64 entry_count, entry_bytes, code_bits;
  const int* candidates;
  i64 candidate_count;
  u8 *least, *greatest;
  i64 least_bytes, greatest_bytes;
};

struct OutputPage {
  i64 chunk, number, first_level, level_count;
  const int* selection;
  i64 first_item, value_count, has_forbidden_null, plain_bytes, delta_bytes, zero_deltas, encoding;
  u8* target;
  int* candidates;
  i64 nbytes;
};

// The tables lie in host memory, so a block reads its rows once, into shared memory. All of it calls this.
template <typename Row>
__device__ __forceinline__ void fetch_rows(Row* copy, const Row* rows, int count = 1) {
  for (int word = threadIdx.x; word < count * sizeof(Row) / 8; word += THREADS)
    ((i64*)copy)[word] = ((const i64*)rows)[word];
  __syncthreads();
}
