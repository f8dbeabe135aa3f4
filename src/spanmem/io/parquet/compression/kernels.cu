// Checks stored pages, and decompresses those that are Snappy. A block takes a page.
#include "crc32.cuh"
#include "framing.cuh"
#include "snappy.cuh"
#include "structs.cuh"

// Gives all of the block its page. The table lies in host memory, so it is read only once.
__device__ __forceinline__ const StoredPage& own_page(const StoredPage* pages) {
  __shared__ StoredPage page;
  if (threadIdx.x < sizeof(page) / 8) ((i64*)&page)[threadIdx.x] = ((const i64*)(pages + blockIdx.x))[threadIdx.x];
  __syncthreads();
  return page;
}

extern "C" __global__ void __launch_bounds__(256) check_pages(i64 count, StoredPage* pages) {
  const StoredPage& page = own_page(pages);
  const bool is_wrong = page.checksum >= 0 && block_crc32(page.stored, page.stored_bytes) != page.checksum;
  if (threadIdx.x) return;
  const u8* body = page.stored + page.level_bytes;
  const i64 body_bytes = page.stored_bytes - page.level_bytes;
  Verdict& verdict = pages[blockIdx.x].verdict;
  if (is_wrong) verdict = WRONG_CHECKSUM;
  else if (page.codec == ZSTD && !is_one_zstd_frame(body, body_bytes, page.target_bytes)) verdict = UNUSUAL_FRAMING;
  else if (page.codec == GZIP && !is_one_gzip_member(body, body_bytes, page.target_bytes)) verdict = UNUSUAL_FRAMING;
}

extern "C" __global__ void __launch_bounds__(snappy::THREADS, 2) decompress_snappy(i64 count, StoredPage* pages) {
  const StoredPage& page = own_page(pages);
  if (page.codec != SNAPPY || page.verdict != SOUND) return;
  const u8* body = page.stored + page.level_bytes;
  const bool is_sound = snappy::decompress(body, page.stored_bytes - page.level_bytes, page.target, page.target_bytes);
  if (!is_sound && threadIdx.x == 0) pages[blockIdx.x].verdict = MALFORMED;
}

// A gzip member ends with the checksum of its output, which nvCOMP does not verify. The host's codec does.
extern "C" __global__ void __launch_bounds__(256) check_gzip_output(i64 count, StoredPage* pages) {
  const StoredPage& page = own_page(pages);
  if (page.codec != GZIP || page.verdict != SOUND) return;
  const u32 checksum = block_crc32(page.target, page.target_bytes);
  if (threadIdx.x == 0 && checksum != framing_number(page.stored + page.stored_bytes - 8, 4))
    pages[blockIdx.x].verdict = MALFORMED;
}
