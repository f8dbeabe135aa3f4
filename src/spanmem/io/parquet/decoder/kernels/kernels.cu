// Decodes Parquet's pages. These run in order, and ../__init__.py says what happens between them.
#include "levels.cuh"
#include "listing.cuh"
#include "values.cuh"

// A block works on a copy of its rows of the tables, which it reads in one go. Some lie in host memory.
template <typename Struct>
__device__ __forceinline__ void copy_struct(Struct* target, const Struct* source) {
  __syncthreads();
  if (threadIdx.x < sizeof(Struct) / 8) ((i64*)target)[threadIdx.x] = ((const i64*)source)[threadIdx.x];
  __syncthreads();
}

// One thread takes a window. It has a block to itself, since no two take the same branches.
extern "C" __global__ void list_pages(i64 count, ChunkWindow* windows) {
  ChunkWindow window = windows[blockIdx.x];
  list_window(window);
  windows[blockIdx.x] = window;
}

// A thread takes a range.
extern "C" __global__ void describe_pages(i64 count, const PageRange* ranges, StoredPage* stored_pages, Page* pages) {
  if (thread_number() < count) describe_range(ranges[thread_number()], stored_pages, pages);
}

// A block takes a page, which has been decompressed.
extern "C" __global__ void __launch_bounds__(THREADS) measure_pages(i64 count, Page* pages) {
  __shared__ Page page;
  __shared__ Leaf leaf;
  copy_struct(&page, pages + blockIdx.x);
  copy_struct(&leaf, page.leaf);
  Fault fault = NO_FAULT;
  if (page.kind != DICTIONARY_PAGE && !measure_levels(page, leaf)) fault = BAD_LEVELS;
  else if (page.traits & IS_FIRST_DATA_PAGE && page.continues_row) fault = BEGINS_IN_LIST;
  else if (!measure_values(page, leaf)) fault = BAD_VALUES;
  if (threadIdx.x == 0) page.fault = fault;
  copy_struct(pages + blockIdx.x, &page);
}

// A block takes a leaf. This runs after `measure_pages`, and again after `decode_pages` for the text.
extern "C" __global__ void __launch_bounds__(THREADS) sum_pages(i64 count, LeafTotals* all_totals) {
  __shared__ LeafTotals totals;
  copy_struct(&totals, all_totals + blockIdx.x);
  sum_leaf(totals);
  copy_struct(all_totals + blockIdx.x, &totals);
}

// A block takes a dictionary, and copies its entries to the host.
extern "C" __global__ void __launch_bounds__(THREADS) copy_entries(i64 count, const CodedDictionary* dictionaries) {
  __shared__ CodedDictionary dictionary;
  copy_struct(&dictionary, dictionaries + blockIdx.x);
  const Page& page = *dictionary.page;
  if (page.fault) return;
  for (i64 at = threadIdx.x; at < page.data_bytes; at += THREADS) dictionary.text[at] = page.data[at];
  for (i64 bound = threadIdx.x; bound < 2 * page.values; bound += THREADS) {
    const View view = page.views[bound / 2];
    dictionary.bounds[bound] = dictionary.text_offset + view.start + bound % 2 * view.length;
  }
}

// A block takes a dictionary, and turns it into one of new codes. Those take the place of its views.
extern "C" __global__ void __launch_bounds__(THREADS) recode_entries(i64 count, const CodedDictionary* dictionaries) {
  __shared__ CodedDictionary dictionary;
  copy_struct(&dictionary, dictionaries + blockIdx.x);
  if (!dictionary.new_codes) return;
  Page& page = *dictionary.page;
  int* codes = (int*)page.views;
  for (i64 entry = threadIdx.x; entry < page.values; entry += THREADS) codes[entry] = dictionary.new_codes[entry];
  __syncthreads();
  if (threadIdx.x) return;
  page.data = (const u8*)codes;
  page.views = nullptr;
}

// A block takes a page, and fills the slots of its kept rows. Text is only located and measured.
// `words` is for a CPU.
extern "C" __global__ void __launch_bounds__(THREADS) decode_pages(i64 count, Page* pages, i64 words) {
  __shared__ Page page;
  __shared__ Leaf leaf;
  copy_struct(&page, pages + blockIdx.x);
  if (page.kind == DICTIONARY_PAGE) return;
  copy_struct(&leaf, page.leaf);
  if (threadIdx.x == 0) {
    u8* scratch = leaf.scratch + page.scratch_offset;
    page.slot_numbers = (int*)take_scratch(scratch, slot_number_bytes(page));
    page.expanded = scratch;
  }
  __syncthreads();

  SlotWriter writer{.page = page, .leaf = leaf};
  if (page.slot_numbers || leaf.mask_count || leaf.max_repetition) writer.fault = write_levels(page, leaf);
  if (page.present && !write_values(page, leaf, writer)) writer.fault = BAD_VALUES;

  if (leaf.offsets && page.first_slot == 0 && threadIdx.x == 0) leaf.offsets[0] = 0;
  if (leaf.conversion == FIXED_BYTES) {
    for (i64 slot = page.first_slot + threadIdx.x; slot < page.first_slot + page.kept_slots; slot += THREADS)
      leaf.offsets[slot + 1] = (slot + 1) * leaf.width;
  }
  if (leaf.conversion == TEXT) {
    const i64 text_bytes = block_sums(writer.text_bytes).total;
    if (threadIdx.x == 0) pages[blockIdx.x].text_bytes = text_bytes;
  }
  if (writer.fault) pages[blockIdx.x].fault = writer.fault;
}

// A block takes a page, and leaves at once unless that has text.
extern "C" __global__ void __launch_bounds__(THREADS) copy_text(i64 count, const Page* pages) {
  __shared__ Page page;
  __shared__ Leaf leaf;
  copy_struct(&page, pages + blockIdx.x);
  if (!page.kept_slots) return;
  copy_struct(&leaf, page.leaf);
  if (leaf.conversion == TEXT) write_text(page, leaf);
}
