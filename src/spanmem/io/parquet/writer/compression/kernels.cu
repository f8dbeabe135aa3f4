// Compresses fragments of pages with Snappy, and takes the pages' checksums.
#include "../../compression/crc32.cuh"

// structs.py explains the fields.
struct PageFragment {
  const u8* source;
  i64 source_bytes, page_bytes;
  u8* target;
  i64 target_bytes;
};

constexpr int HASH_BITS = 14, MIN_MATCH_BYTES = 4, MAX_MATCH_BYTES = 64;

// This reads the two aligned words that hold the four bytes, so the source must be followed by slack.
__device__ __forceinline__ u32 load_four_bytes(const u8* at) {
  const u32* words = (const u32*)(u64(at) & ~3ull);
  return __funnelshift_r(words[0], words[1], 8 * u32(u64(at) & 3));
}

// Writes the lowest bytes of a tag, a lane each.
__device__ __forceinline__ u8* put_tag(u8* at, u32 tag, int nbytes) {
  if (threadIdx.x < nbytes) at[threadIdx.x] = tag >> 8 * threadIdx.x;
  return at + nbytes;
}

__device__ __forceinline__ u8* put_literal(u8* at, const u8* source, int length) {
  if (!length) return at;
  at = length <= 60 ? put_tag(at, length - 1 << 2, 1) : put_tag(at, 61 << 2 | length - 1 << 8, 3);
  for (int i = threadIdx.x; i < length; i += 32) at[i] = source[i];
  return at + length;
}

__device__ __forceinline__ u8* put_copy(u8* at, int distance, int length) {
  if (length < 12 && distance < 2048)
    return put_tag(at, 1 | length - 4 << 2 | distance >> 8 << 5 | (distance & 255) << 8, 2);
  return put_tag(at, 2 | length - 1 << 2 | distance << 8, 3);
}

// Returns how many bytes from `here` on repeat those from `earlier` on, up to `limit`.
__device__ __forceinline__ int match_length(const u8* earlier, const u8* here, int limit) {
  for (int length = 0; length < limit; length += 4) {
    const u32 differences = load_four_bytes(earlier + length) ^ load_four_bytes(here + length);
    if (differences) return min(length + (__ffs(differences) - 1) / 8, limit);
  }
  return limit;
}

// A block is one warp, and compresses one fragment. It moves a window of 32 positions through it. Each lane finds
// the match that begins at its position, and then the warp takes those matches in order that do not overlap.
extern "C" __global__ void __launch_bounds__(32) compress_fragments(i64 count, PageFragment* fragments) {
  __shared__ u16 last_seen[1 << HASH_BITS];  // the position at which each hash of four bytes last occurred
  const PageFragment fragment = fragments[blockIdx.x];
  const u8* source = fragment.source;
  const int size = fragment.source_bytes, lane = threadIdx.x;
  for (int slot = lane; slot < 1 << HASH_BITS; slot += 32) last_seen[slot] = 0;

  u8* at = fragment.target;
  for (i64 rest = fragment.page_bytes; rest; rest >>= 7) at = put_tag(at, rest & 127 | (rest > 127) << 7, 1);

  int written = 0;  // how much of the source the output holds
  for (int window = 0; window + MIN_MATCH_BYTES <= size;) {
    const int position = window + lane;
    const bool can_match = position + MIN_MATCH_BYTES <= size;
    const u32 hash = can_match ? load_four_bytes(source + position) * 0x9E3779B1u >> 32 - HASH_BITS : 0;
    __syncwarp();
    const int earlier = last_seen[hash];
    __syncwarp();
    if (can_match) last_seen[hash] = position;  // Of lanes with equal hashes, any may win.

    int length = 0;
    if (can_match && earlier < position)
      length = match_length(source + earlier, source + position, min(size - position, MAX_MATCH_BYTES));
    // A match gives way to a longer one that begins a byte later.
    const bool gives_way = __shfl_down_sync(ALL_LANES, length, 1) > length;
    u32 matches = __ballot_sync(ALL_LANES, length >= MIN_MATCH_BYTES && !gives_way);
    while (matches) {
      const int owner = __ffs(matches) - 1, start = window + owner;
      const int taken = __shfl_sync(ALL_LANES, length, owner);
      at = put_literal(at, source + written, start - written);
      at = put_copy(at, start - __shfl_sync(ALL_LANES, earlier, owner), taken);
      written = start + taken;
      matches = owner + taken < 32 ? matches & ALL_LANES << owner + taken : 0;
    }
    // The longer that nothing has matched, the more is skipped, which hurries through noise.
    window = max(written, window + 32 + max(window - written, 0) / 16);
  }
  at = put_literal(at, source + written, size - written);
  if (lane == 0) fragments[blockIdx.x].target_bytes = at - fragment.target;
}

// A block takes the checksum of one page, whose fragments are those from `first_fragments[page]` to the next page's.
extern "C" __global__ void checksum_pages(i64 count, const i64* first_fragments, const PageFragment* fragments,
                                          i64* checksums) {
  const PageFragment* end = fragments + first_fragments[blockIdx.x + 1];
  u32 checksum = 0;
  for (const PageFragment* fragment = fragments + first_fragments[blockIdx.x]; fragment < end; fragment++)
    checksum = block_crc32(fragment->target, fragment->target_bytes, checksum);
  if (threadIdx.x == 0) checksums[blockIdx.x] = checksum;
}
