// Decodes Parquet's two encodings of integers with a whole block: the hybrid of run lengths and bit
// packing, and DELTA_BINARY_PACKED.
//
// Only one thread can find the runs or miniblocks, since each begins where the one before ends. It
// lists some in shared memory, and then all threads decode their values.
#pragma once
#include "bytes.cuh"

constexpr int MAX_LISTED = THREADS;

struct HybridRuns {
  u32 firsts[MAX_LISTED + 1];  // the index of each run's first value, and the index after the last run
  u32 payloads[MAX_LISTED];    // the repeated value, or the offset of the packed ones
  bool is_packed[MAX_LISTED];
  int count;
};

// Lists the runs from value `first` on. It stops before one that is malformed.
__device__ __forceinline__ void list_runs(ByteReader& reader, const u8* data, int bits, u32 first, u32 count,
                                          HybridRuns& runs) {
  int listed = 0;
  while (listed < MAX_LISTED && first < count) {
    const u64 header = reader.varint();
    const bool is_packed = header & 1;
    const u32 length = min(is_packed ? (header >> 1) * 8 : header >> 1, u64(count - first));
    u64 payload = 0;
    if (is_packed) {
      payload = reader.at - data;
      reader.skip((u64(length) * bits + 7) / 8);
    } else {
      for (int shift = 0; shift < bits; shift += 8) payload |= reader.byte() << shift;
    }
    reader.is_sound &= length > 0 && header >> 32 == 0 && (is_packed || payload >> bits == 0);
    if (!reader.is_sound) break;
    runs.firsts[listed] = first;
    runs.payloads[listed] = payload;
    runs.is_packed[listed++] = is_packed;
    first += length;
  }
  runs.firsts[listed] = first;
  runs.count = listed;
}

// Calls `use(index, value)` for `count` values of up to 32 bits. Returns false if they are not all there.
template <typename Use>
__device__ __forceinline__ bool for_each_hybrid(const u8* data, i64 nbytes, int bits, u32 count, Use use) {
  __shared__ HybridRuns runs;
  ByteReader reader{.at = data, .end = data + nbytes};
  for (u32 first = 0; first < count;) {
    if (threadIdx.x == 0) list_runs(reader, data, bits, first, count, runs);
    __syncthreads();
    const u32 end = runs.firsts[runs.count];
    int run = 0;
    for (u32 index = first + threadIdx.x; index < end; index += THREADS) {
      while (runs.firsts[run + 1] <= index) run++;
      const u32 payload = runs.payloads[run];
      use(index, runs.is_packed[run] ? u32(load_bits(data + payload, u64(index - runs.firsts[run]) * bits, bits))
                                     : payload);
    }
    __syncthreads();
    if (end == first) return false;
    first = end;
  }
  return true;
}

struct Miniblocks {
  i64 least_deltas[MAX_LISTED];
  u32 offsets[MAX_LISTED];
  u8 bits[MAX_LISTED];
  int count;
  u32 end_offset;
};

// Steps through the miniblocks of a DELTA_BINARY_PACKED stream.
struct MiniblockReader {
  ByteReader reader;
  u32 miniblocks_per_block, miniblock_size;
  u32 left_in_block = 0;
  i64 least_delta = 0;
  const u8* bit_widths = nullptr;

  // Lists the miniblocks of the next `deltas`. It stops before one that is malformed.
  __device__ void list(const u8* data, u32 deltas, Miniblocks& miniblocks) {
    int listed = 0;
    while (listed < MAX_LISTED && deltas) {
      if (!left_in_block) {
        least_delta = reader.zigzag();
        bit_widths = reader.at;
        reader.skip(miniblocks_per_block);
        left_in_block = miniblocks_per_block;
      }
      if (!reader.is_sound) break;
      const u64 bits = *bit_widths++, length = min(miniblock_size, deltas), bytes_left = reader.end - reader.at;
      reader.is_sound = bits <= 64 && (length * bits + 7) / 8 <= bytes_left;
      if (!reader.is_sound) break;
      miniblocks.least_deltas[listed] = least_delta;
      miniblocks.offsets[listed] = reader.at - data;
      miniblocks.bits[listed++] = bits;
      reader.skip(min(miniblock_size / 8 * bits, bytes_left));  // Some writers do not pad the last.
      left_in_block--;
      deltas -= length;
    }
    miniblocks.count = listed;
    miniblocks.end_offset = reader.at - data;
  }
};

// Calls `use(index, value)` for the `count` values of a DELTA_BINARY_PACKED stream, at least one.
// Returns the size of the stream, or -1 if it is malformed.
template <typename Use>
__device__ __forceinline__ i64 for_each_delta(const u8* data, i64 nbytes, u32 count, Use use) {
  __shared__ Miniblocks miniblocks;
  ByteReader header{.at = data, .end = data + nbytes};
  const u64 block_size = header.varint(), miniblocks_per_block = header.varint(), stated_count = header.varint();
  i64 previous = header.zigzag();
  const bool has_sizes = 0 < miniblocks_per_block && miniblocks_per_block <= block_size && block_size < 1u << 31;
  if (!header.is_sound || stated_count != count || !has_sizes || block_size % (32 * miniblocks_per_block)) return -1;
  const u32 size = u32(block_size) / u32(miniblocks_per_block);
  MiniblockReader reader{.reader = header, .miniblocks_per_block = u32(miniblocks_per_block), .miniblock_size = size};
  if (threadIdx.x == 0) use(0, previous);

  i64 stream_bytes = header.at - data;
  for (u32 first = 1; first < count;) {
    __syncthreads();
    if (threadIdx.x == 0) reader.list(data, count - first, miniblocks);
    __syncthreads();
    const u32 listed = min(u64(miniblocks.count) * size, u64(count - first));
    if (!listed) return -1;
    stream_bytes = miniblocks.end_offset;
    for (u32 base = 0; base < listed; base += THREADS) {
      const u32 item = base + threadIdx.x, miniblock = item / size;
      u64 delta = 0;
      if (item < listed) {
        const int bits = miniblocks.bits[miniblock];
        delta = load_bits(data + miniblocks.offsets[miniblock], u64(item % size) * bits, bits);
        delta += miniblocks.least_deltas[miniblock];
      }
      const BlockSums sums = block_sums(delta);
      if (item < listed) use(first + item, i64(u64(previous) + sums.before + delta));
      previous = u64(previous) + sums.total;
    }
    first += listed;
  }
  __syncthreads();
  return stream_bytes;
}
