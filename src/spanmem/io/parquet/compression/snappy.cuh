// Decompresses Snappy's raw format, with one block for a page. Every read and write is bounded.
//
// A stream is a chain of elements, each a literal or a copy of earlier output. The block takes a tile
// of the stream at a time, in two steps:
//
// 1. It finds the elements. Each thread has a segment of the tile, and works out for every byte of it
//    where a chain that started there would leave the segment. The true chain then takes one hop a segment.
// 2. It makes their output, a window at a time, with one thread for each byte. A byte that repeats
//    another of the same window gets a pointer to it, and pointer jumping resolves those.
#pragma once
#include "../../../device/kernels/words.cuh"

namespace snappy {

constexpr int THREADS = 256;
constexpr int SEGMENT = 20;  // an odd number of words, so that a warp's threads use different banks
constexpr int WARP_SPAN = 32 * SEGMENT, TILE = THREADS * SEGMENT;
constexpr int MAX_HEADER_BYTES = 5, MAX_ELEMENTS = TILE / 2;
constexpr int WINDOW = 32 * THREADS, BYTES_IN_FLIGHT = 8;
constexpr u32 LONG_LITERAL = 1024;
constexpr u32 IS_LITERAL = 1u << 31, MAX_LENGTH = IS_LITERAL - 1;
constexpr u16 IS_RESOLVED = 1 << 15;

struct Element {
  bool is_literal;
  u32 header_bytes, length, distance;
  __device__ u32 stored_bytes() const { return header_bytes + (is_literal ? length : 0); }
};

struct SharedState {
  u8 tile[TILE + MAX_HEADER_BYTES];
  union {
    u16 exits[TILE];    // where a chain from each byte leaves that byte's segment; TILE if it leaves the tile
    u16 cells[WINDOW];  // a byte of output with IS_RESOLVED, or the place of an earlier one that is the same
  };
  u16 warp_exits[THREADS];    // where a chain from each of a warp's first 32 bytes leaves the warp's span
  u32 starts[MAX_ELEMENTS];   // where each element's output begins
  u32 sources[MAX_ELEMENTS];  // a copy's distance, or IS_LITERAL and the place of its bytes in the tile
  u32 start_bits[THREADS];    // a bit for each byte of the window at which an element begins
  u32 elements_before[THREADS];  // those that begin before each word of `start_bits`
  i64 warp_sums[THREADS / 32];
  i64 total;
  u32 consumed;
};

__device__ __forceinline__ u32 little_endian(const u8* bytes, int count) {
  u32 value = 0;
  for (int i = 0; i < count; i++) value |= u32(bytes[i]) << 8 * i;
  return value;
}

// Reads an element's header, which takes up to MAX_HEADER_BYTES.
__device__ __forceinline__ Element parse(const u8* header) {
  const u32 tag = header[0], kind = tag & 3, length = (tag >> 2) + 1;
  if (kind == 1) return {.header_bytes = 2, .length = (tag >> 2 & 7) + 4, .distance = tag >> 5 << 8 | header[1]};
  if (kind == 2) return {.header_bytes = 3, .length = length, .distance = little_endian(header + 1, 2)};
  if (kind == 3) return {.header_bytes = 5, .length = length, .distance = little_endian(header + 1, 4)};
  if (length <= 60) return {.is_literal = true, .header_bytes = 1, .length = length};
  const u32 long_length = min(little_endian(header + 1, length - 60), MAX_LENGTH - 1) + 1;
  return {.is_literal = true, .header_bytes = length - 59, .length = long_length};
}

// Returns where the first element at or after this thread's segment begins. `limit` ends the tile.
__device__ __forceinline__ u32 find_first_element(SharedState& state, u32 limit) {
  const u32 start = threadIdx.x * SEGMENT, end = start + SEGMENT;
  for (int at = min(end, limit) - 1; at >= int(start); at--) {
    const u32 next = at + parse(state.tile + at).stored_bytes();
    state.exits[at] = next >= limit ? TILE : next >= end ? next : state.exits[next];
  }
  __syncwarp();
  const u32 warp_start = threadIdx.x / 32 * WARP_SPAN;
  u32 at = warp_start + threadIdx.x % 32;
  while (at < min(warp_start + WARP_SPAN, limit)) at = state.exits[at];
  state.warp_exits[threadIdx.x] = at;
  __syncthreads();

  at = 0;
  while (at < warp_start) {
    const u32 warp = at / WARP_SPAN, offset = at % WARP_SPAN;
    at = offset < 32 ? state.warp_exits[32 * warp + offset] : state.exits[at];
  }
  while (at < start) at = state.exits[at];
  return at;
}

// Returns the sum of `value` over the threads before this one, and leaves the whole sum in `state.total`.
__device__ __forceinline__ i64 sum_before(SharedState& state, i64 value) {
  const i64 before = block_exclusive_sum(value, state.warp_sums);
  if (threadIdx.x == THREADS - 1) state.total = before + value;
  __syncthreads();
  return before;
}

// Makes `nbytes` of output from `first` on. `input` is the tile's first byte in the stream.
__device__ __forceinline__ void write_window(SharedState& state, const u8* input, u8* output, u32 first, u32 nbytes) {
  const u32 bits_through_lane = ~0u >> (31 - threadIdx.x % 32);
  for (u32 base = threadIdx.x; base < nbytes; base += BYTES_IN_FLIGHT * THREADS) {
    u16 cells[BYTES_IN_FLIGHT];
    const u8* sources[BYTES_IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < BYTES_IN_FLIGHT; i++) {
      const u32 byte = base + i * THREADS;
      sources[i] = nullptr;
      if (byte >= nbytes) continue;
      const u32 begun = __popc(state.start_bits[byte / 32] & bits_through_lane);
      const u32 element = state.elements_before[byte / 32] + begun - 1, source = state.sources[element];
      cells[i] = byte - source;
      if (source & IS_LITERAL) sources[i] = input + (source - IS_LITERAL + first + byte - state.starts[element]);
      else if (source > byte) sources[i] = output + (first + byte - source);
    }
#pragma unroll
    for (int i = 0; i < BYTES_IN_FLIGHT; i++)
      if (sources[i]) cells[i] = *sources[i] | IS_RESOLVED;
#pragma unroll
    for (int i = 0; i < BYTES_IN_FLIGHT; i++)
      if (base + i * THREADS < nbytes) state.cells[base + i * THREADS] = cells[i];
  }
  __syncthreads();

  // This needs no barriers: whatever a thread finds in another's cell leads to the same byte.
  volatile u16* cells = state.cells;
  for (u32 byte = threadIdx.x; byte < nbytes; byte += THREADS) {
    u16 cell = cells[byte];
    while (!(cell & IS_RESOLVED)) {
      cell = cells[cell];
      cells[byte] = cell;
    }
    output[first + byte] = u8(cell);
  }
}

// Makes the output from `first` to `end` of a tile's elements, of which this thread listed `own_count`.
__device__ __forceinline__ void write_elements(SharedState& state, const u8* input, u8* output, u32 first, u32 end,
                                               u32 own_first, u32 own_count) {
  u32 elements_before = 0;
  for (; first < end; first += WINDOW) {
    state.start_bits[threadIdx.x] = 0;
    __syncthreads();
    for (u32 element = own_first; element < own_first + own_count; element++) {
      const u32 byte = state.starts[element] - first;
      if (byte < WINDOW) atomicOr(&state.start_bits[byte / 32], 1u << byte % 32);
    }
    __syncthreads();
    state.elements_before[threadIdx.x] = elements_before + sum_before(state, __popc(state.start_bits[threadIdx.x]));
    elements_before += state.total;
    __syncthreads();
    write_window(state, input, output, first, min(end - first, u32(WINDOW)));
  }
}

// How much of the stream has been read, and how much output made.
struct Progress { u32 consumed, produced; };

// Decompresses the elements that begin in the next tile. Returns false if one is out of bounds.
__device__ __forceinline__ bool decompress_tile(SharedState& state, const u8* stream, u32 stream_bytes, u8* output,
                                                u32 output_bytes, Progress& progress) {
  const u8* input = stream + progress.consumed;
  const u32 input_bytes = stream_bytes - progress.consumed, limit = min(input_bytes, u32(TILE));
  __syncthreads();
#pragma unroll 7
  for (u32 at = threadIdx.x; at < limit + MAX_HEADER_BYTES; at += THREADS)
    state.tile[at] = at < input_bytes ? input[at] : 0;
  __syncthreads();

  // Count the elements and their output. One sum carries both.
  constexpr int COUNT_BITS = 12;
  const u32 first = find_first_element(state, limit), end = min((threadIdx.x + 1) * SEGMENT, limit);
  i64 own = 0;
  for (u32 at = first; at < end;) {
    const Element element = parse(state.tile + at);
    own += i64(element.length) << COUNT_BITS | 1;
    at += element.stored_bytes();
    if (at >= limit) state.consumed = at;
  }
  const i64 before = sum_before(state, own), tile_output = state.total >> COUNT_BITS;
  const u32 consumed = state.consumed;
  if (consumed > input_bytes || tile_output > output_bytes - progress.produced) return false;

  const u32 own_first = before % (1 << COUNT_BITS), own_count = own % (1 << COUNT_BITS);
  u32 at = first, start = progress.produced + (before >> COUNT_BITS);
  bool is_sound = true;
  for (u32 number = own_first; number < own_first + own_count; number++) {
    const Element element = parse(state.tile + at);
    is_sound &= element.is_literal || (element.distance > 0 && element.distance <= start);
    state.starts[number] = start;
    state.sources[number] = element.is_literal ? IS_LITERAL | at + element.header_bytes : element.distance;
    at += element.stored_bytes();
    start += element.length;
  }
  if (!__syncthreads_and(is_sound)) return false;

  write_elements(state, input, output, progress.produced, progress.produced + tile_output, own_first, own_count);
  progress.consumed += consumed;
  progress.produced += tile_output;
  return true;
}

// Copies the next element if it is a long literal within bounds, as noise is stored. Says whether it did.
__device__ __forceinline__ bool copy_long_literal(const u8* stream, u32 stream_bytes, u8* output, u32 output_bytes,
                                                  Progress& progress) {
  const u32 input_bytes = stream_bytes - progress.consumed;
  if (input_bytes < LONG_LITERAL) return false;
  const Element element = parse(stream + progress.consumed);
  const bool fits = element.stored_bytes() <= input_bytes && element.length <= output_bytes - progress.produced;
  if (element.length < LONG_LITERAL || !fits) return false;
  const u8* __restrict__ source = stream + progress.consumed + element.header_bytes;
  u8* __restrict__ target = output + progress.produced;
#pragma unroll 16
  for (u32 i = threadIdx.x; i < element.length; i += THREADS) target[i] = source[i];
  progress.consumed += element.stored_bytes();
  progress.produced += element.length;
  return true;
}

// Returns false unless the stream gives exactly `output_bytes`. All of a block of THREADS calls it.
__device__ __forceinline__ bool decompress(const u8* stream, u32 stream_bytes, u8* output, u32 output_bytes) {
  __shared__ SharedState state;
  Progress progress{};
  u64 stated_bytes = 0;
  for (u32 byte = 128; byte >= 128; progress.consumed++) {
    if (progress.consumed == min(stream_bytes, 5u)) return false;
    byte = stream[progress.consumed];
    stated_bytes |= u64(byte & 127) << 7 * progress.consumed;
  }
  if (stated_bytes != output_bytes) return false;
  while (progress.consumed < stream_bytes) {
    if (copy_long_literal(stream, stream_bytes, output, output_bytes, progress)) continue;
    if (!decompress_tile(state, stream, stream_bytes, output, output_bytes, progress)) return false;
  }
  return progress.produced == output_bytes;
}

}  // namespace snappy
