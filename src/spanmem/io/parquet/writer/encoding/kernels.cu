// Encodes all pages of a row group, with a block for each page. __init__.py says in which order these run.
#include "../../enums.cuh"
#include "dictionary.cuh"
#include "integers.cuh"
#include "shredding.cuh"

// Finds each page's rows and writes their levels. It also clears the dictionaries for the next kernel.
extern "C" __global__ void __launch_bounds__(THREADS) shred_pages(i64 count, OutputPage* pages, OutputChunk* chunks) {
  __shared__ OutputPage page;
  __shared__ OutputChunk chunk;
  __shared__ PathStep steps[MAX_DEPTH];
  fetch_rows(&page, pages + blockIdx.x);
  fetch_rows(&chunk, chunks + page.chunk);
  fetch_rows(steps, chunk.steps, chunk.depth);

  const i64 chunk_thread = page.number * THREADS + threadIdx.x;
  if (chunk_thread < 2) chunk.counters[chunk_thread] = 0;
  for (i64 slot = chunk_thread; slot < 2 * chunk.max_entries; slot += chunk.page_count * THREADS) chunk.slots[slot] = 0;

  const i64 first_row = first_row_of_page(chunk, steps, page.number);
  const i64 end_row = first_row_of_page(chunk, steps, page.number + 1);
  const RowStart start = start_of_row(chunk, steps, first_row);
  RowCounts counts{.levels = u32(end_row - first_row), .values = u32(end_row - first_row)};
  if (chunk.definitions) counts = shred_rows(chunk, steps, first_row, end_row, start);
  if (threadIdx.x) return;
  OutputPage& result = pages[blockIdx.x];
  result.first_level = start.level;
  result.level_count = counts.levels;
  result.selection = chunk.selection ? chunk.selection + start.item : nullptr;
  result.first_item = start.item;
  result.value_count = counts.values;
  result.has_forbidden_null = counts.has_forbidden_null;
}

extern "C" __global__ void __launch_bounds__(THREADS)
build_dictionaries(i64 count, OutputPage* pages, OutputChunk* chunks) {
  __shared__ OutputPage page;
  __shared__ OutputChunk chunk;
  fetch_rows(&page, pages + blockIdx.x);
  fetch_rows(&chunk, chunks + page.chunk);
  if (!chunk.max_entries) return;
  for (int value = threadIdx.x; value < page.value_count; value += THREADS)
    if (!insert_item(chunk, item_of(page, value))) return;
}

// Reports the size of each dictionary, and the bytes that each page's values would take without one.
extern "C" __global__ void __launch_bounds__(THREADS) measure_pages(i64 count, OutputPage* pages, OutputChunk* chunks) {
  __shared__ OutputPage page;
  __shared__ OutputChunk chunk;
  fetch_rows(&page, pages + blockIdx.x);
  fetch_rows(&chunk, chunks + page.chunk);

  const i64 entry_count = has_overflowed(chunk) ? 0 : chunk.counters[0];
  if (page.number == 0 && threadIdx.x == 0) {
    chunks[page.chunk].entry_count = entry_count;
    chunks[page.chunk].entry_bytes = chunk.counters[1];
  }
  if (entry_count > 0 && entry_count <= FEW_ENTRIES) return;

  i64 plain_bytes = chunk.kind == BOOLEAN_VALUE ? (page.value_count + 7) / 8 : page.value_count * chunk.size;
  if (chunk.kind == TEXT) {
    i64 own_bytes = 0;
    for (int value = threadIdx.x; value < page.value_count; value += THREADS)
      own_bytes += plain_bytes_of(chunk, item_of(page, value));
    plain_bytes = block_sums(own_bytes).total;
  }
  i64 zero_deltas = 0;
  const bool is_integer = chunk.kind == SIGNED || chunk.kind == UNSIGNED;
  const i64 delta_bytes = is_integer ? measure_deltas(chunk, page, zero_deltas) : NONE;
  if (threadIdx.x) return;
  pages[blockIdx.x].plain_bytes = plain_bytes;
  pages[blockIdx.x].delta_bytes = delta_bytes;
  pages[blockIdx.x].zero_deltas = zero_deltas;
}

extern "C" __global__ void __launch_bounds__(THREADS) encode_pages(i64 count, OutputPage* pages, OutputChunk* chunks) {
  __shared__ OutputPage page;
  __shared__ OutputChunk chunk;
  fetch_rows(&page, pages + blockIdx.x);
  fetch_rows(&chunk, chunks + page.chunk);

  u8* at = page.target;
  if (page.number != NONE) {
    at = put_levels(at, page, chunk.repetitions, chunk.max_repetition);
    at = put_levels(at, page, chunk.definitions, chunk.max_definition);
  }
  if (page.encoding == RLE_DICTIONARY) {
    if (threadIdx.x == 0) *at = chunk.code_bits;
    at = put_runs(at + 1, page.value_count, chunk.code_bits, [&](int i) { return code_of(chunk, item_of(page, i)); });
  } else if (page.encoding == DELTA_BINARY_PACKED) {
    at = put_deltas(chunk, page, at);
  } else {
    at = put_plain(chunk, page, at);
  }
  if (threadIdx.x == 0) pages[blockIdx.x].nbytes = at - page.target;
}

struct ExtremeItems {
  int least, greatest;
};

// Widens `extremes` to take in an item. It passes over NONE and NaN.
__device__ __noinline__ ExtremeItems with_item(ExtremeItems extremes, const OutputChunk& chunk, int item) {
  if (item == NONE || is_nan(chunk, item)) return extremes;
  if (extremes.least == NONE) return {.least = item, .greatest = item};
  if (compare_items(chunk, item, extremes.least, MAX_EXTREME_BYTES) < 0) extremes.least = item;
  else if (compare_items(chunk, item, extremes.greatest, MAX_EXTREME_BYTES) > 0) extremes.greatest = item;
  return extremes;
}

// Gives thread 0 the extremes of `count` items. They are listed in `selection`, or else count up from `first_item`.
__device__ __noinline__ ExtremeItems block_extremes(const OutputChunk& chunk, const int* selection, int first_item,
                                                    int count) {
  __shared__ ExtremeItems of_thread[THREADS];
  ExtremeItems own{.least = NONE, .greatest = NONE};
  for (int i = threadIdx.x; i < count; i += THREADS)
    own = with_item(own, chunk, selection ? selection[i] : first_item + i);
#pragma unroll 1
  for (int half = THREADS / 2; half; half /= 2) {
    if (threadIdx.x / half == 1) of_thread[threadIdx.x] = own;
    __syncthreads();
    if (threadIdx.x >= half) continue;
    const ExtremeItems other = of_thread[threadIdx.x + half];
    own = with_item(with_item(own, chunk, other.least), chunk, other.greatest);
  }
  return own;
}

// A page of codes has no candidates, since its dictionary page has the same values.
extern "C" __global__ void __launch_bounds__(THREADS) find_extremes(i64 count, OutputPage* pages, OutputChunk* chunks) {
  __shared__ OutputPage page;
  __shared__ OutputChunk chunk;
  fetch_rows(&page, pages + blockIdx.x);
  fetch_rows(&chunk, chunks + page.chunk);
  const int value_count = page.encoding == RLE_DICTIONARY ? 0 : page.value_count;
  const ExtremeItems extremes = block_extremes(chunk, page.selection, page.first_item, value_count);
  if (threadIdx.x) return;
  page.candidates[0] = extremes.least;
  page.candidates[1] = extremes.greatest;
}

// This has a block for each chunk. It writes the least and the greatest of the pages' candidates.
extern "C" __global__ void __launch_bounds__(THREADS) put_statistics(i64 count, OutputChunk* chunks) {
  __shared__ OutputChunk chunk;
  fetch_rows(&chunk, chunks + blockIdx.x);
  const ExtremeItems extremes = block_extremes(chunk, chunk.candidates, 0, chunk.candidate_count);
  if (threadIdx.x || extremes.least == NONE) return;
  const i64 least_bytes = chunk.kind == TEXT ? bytes_of(chunk, extremes.least).length : chunk.size;
  const i64 greatest_bytes = chunk.kind == TEXT ? bytes_of(chunk, extremes.greatest).length : chunk.size;
  if (max(least_bytes, greatest_bytes) > MAX_EXTREME_BYTES) return;
  put_value(chunk, extremes.least, chunk.least);
  put_value(chunk, extremes.greatest, chunk.greatest);
  chunks[blockIdx.x].least_bytes = least_bytes;
  chunks[blockIdx.x].greatest_bytes = greatest_bytes;
}
