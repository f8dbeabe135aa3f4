// Decodes Parquet's pages. These run in order, and ../__init__.py says what happens between them.
// After `list_pages`, a block takes a page.
#include "headers.cuh"
#include "levels.cuh"
#include "values.cuh"

// The tables lie in host memory. So a block works on a copy of its rows, which it reads in one go.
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

extern "C" __global__ void __launch_bounds__(THREADS) measure_pages(i64 count, Page* pages) {
  __shared__ Page page;
  __shared__ Leaf leaf;
  copy_struct(&page, pages + blockIdx.x);
  copy_struct(&leaf, page.leaf);
  Fault fault = NO_FAULT;
  if (page.kind != DICTIONARY_PAGE && !measure_levels(page, leaf)) fault = BAD_LEVELS;
  else if (!measure_values(page, leaf)) fault = BAD_VALUES;
  if (threadIdx.x == 0) page.fault = fault;
  copy_struct(pages + blockIdx.x, &page);
}

// Fills the slots of the kept rows. Text is only located and measured. `words` is for a CPU.
extern "C" __global__ void __launch_bounds__(THREADS) decode_pages(i64 count, Page* pages, i64 words) {
  __shared__ Page page;
  __shared__ Leaf leaf;
  copy_struct(&page, pages + blockIdx.x);
  if (page.kind == DICTIONARY_PAGE) return;
  copy_struct(&leaf, page.leaf);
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

// `numbers` lists the pages of text.
extern "C" __global__ void __launch_bounds__(THREADS) copy_text(i64 count, const i64* numbers, const Page* pages) {
  __shared__ Page page;
  __shared__ Leaf leaf;
  copy_struct(&page, pages + numbers[blockIdx.x]);
  copy_struct(&leaf, page.leaf);
  write_text(page, leaf);
}
