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

constexpr int THREADS = 512;
constexpr int SEGMENT = 12;  // an odd number of words, so that a warp's threads use different banks
constexpr int WARP_SPAN = 32 * SEGMENT, TILE = THREADS * SEGMENT;
constexpr int MAX_OWN_ELEMENTS = SEGMENT / 2, TILE_SLACK = 8;
constexpr int WINDOW = 8192, LOADS_IN_FLIGHT = 8, JUMPS_IN_FLIGHT = 4;
constexpr u32 LONG_LITERAL = 1024;
constexpr u32 IS_LITERAL = 1u << 31, MAX_LENGTH = IS_LITERAL - 1;
constexpr u32 LITERAL_BIAS = IS_LITERAL + (1u << 30);
constexpr u32 NO_ELEMENT = ~0u - WINDOW;  // a start that lies beyond every window
constexpr u32 IS_RESOLVED = 1 << 15;

struct Element {
  bool is_literal;
  u32 header_bytes, length, distance;
  __device__ u32 stored_bytes() const { return header_bytes + (is_literal ? length : 0); }
};

struct SharedState {
  u32 tile[(TILE + TILE_SLACK) / 4];
  union {
    u16 exits[TILE];    // where a chain from each byte leaves that byte's segment; TILE if it leaves the tile
    u16 cells[WINDOW];  // a byte of output with IS_RESOLVED, or the place of an earlier one that is the same
  };
  u16 warp_exits[THREADS];  // where a chain from each of a warp's first 32 bytes leaves the warp's span

  // For each element: a copy's distance; or LITERAL_BIAS, plus how much further into the tile a
  // literal's bytes lie than into the tile's output.
  u32 sources[THREADS * MAX_OWN_ELEMENTS];
  uint2 starts[WINDOW / 32];  // for 32 bytes of the window: the elements that begin there (bits), and before
  i64 warp_sums[THREADS / 32];
  i64 total;
  u32 consumed;
};

// Decodes the header that begins these eight bytes. It has no branch, since a warp's headers differ.
__device__ __forceinline__ Element parse(u64 bytes) {
  const u32 tag = bytes & 255, kind = tag & 3, short_length = (tag >> 2) + 1;
  const u32 operand_bytes = kind ? kind + (kind == 3) : max(short_length, 60u) - 60;
  const u32 operand = bytes >> 8 & ~(~0ull << 8 * operand_bytes);
  const u32 literal_length = operand_bytes ? min(operand, MAX_LENGTH - 1) + 1 : short_length;
  return {.is_literal = kind == 0,
          .header_bytes = 1 + operand_bytes,
          .length = kind == 0 ? literal_length : kind == 1 ? (tag >> 2 & 7) + 4 : short_length,
          .distance = kind == 1 ? operand | tag >> 5 << 8 : operand};
}

__device__ __forceinline__ Element parse_in_tile(const SharedState& state, u32 at) {
  return parse((u64(state.tile[at / 4 + 1]) << 32 | state.tile[at / 4]) >> at % 4 * 8);
}

// Returns where the first element at or after this thread's segment begins. `limit` ends the tile.
__device__ __forceinline__ u32 find_first_element(SharedState& state, u32 limit) {
  const u32 start = threadIdx.x * SEGMENT, end = start + SEGMENT;
  if (start < limit) {
    u32 nexts[SEGMENT];
#pragma unroll
    for (int i = 0; i < SEGMENT; i++) nexts[i] = start + i + parse_in_tile(state, start + i).stored_bytes();
#pragma unroll
    for (int i = SEGMENT - 1; i >= 0; i--)
      state.exits[start + i] = nexts[i] >= limit ? TILE : nexts[i] >= end ? nexts[i] : state.exits[nexts[i]];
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
template <typename Number>
__device__ __forceinline__ Number sum_before(SharedState& state, Number value) {
  const Number before = block_exclusive_sum(value, (Number*)state.warp_sums);
  if (threadIdx.x == THREADS - 1) state.total = before + value;
  __syncthreads();
  return before;
}

// Gives each of a window's `nbytes` cells its byte, or a pointer if that is in the window too.
// `input` and `output` point to where the window begins, counted from the start of the tile and of its output.
__device__ __forceinline__ void fill_cells(SharedState& state, const u8* input, const u8* output, u32 nbytes,
                                           const u8* any_byte) {
  for (u32 base = threadIdx.x; base < nbytes; base += LOADS_IN_FLIGHT * THREADS) {
    u32 pointers[LOADS_IN_FLIGHT], loaded[LOADS_IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; i++) {  // Each loads a byte, needed or not, so that none waits for another.
      const u32 byte = min(base + i * THREADS, nbytes - 1);
      const uint2 starts = state.starts[byte / 32];
      const u32 source = state.sources[starts.y + __popc(starts.x << 31 - byte % 32) - 1];
      const bool is_literal = source & IS_LITERAL, is_near = source <= byte;
      const u8* address = is_literal ? input + int(source - LITERAL_BIAS + byte) : output + int(byte - source);
      loaded[i] = *(is_near ? any_byte : address);
      pointers[i] = is_near ? byte - source : IS_RESOLVED;
    }
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; i++)
      state.cells[base + i * THREADS] = pointers[i] == IS_RESOLVED ? IS_RESOLVED | loaded[i] : pointers[i];
  }
}

// Follows the cells' pointers, and writes the bytes out. This needs no barriers: whatever a thread
// finds in another's cell leads to the same byte.
__device__ __forceinline__ void resolve_cells(volatile u16* cells, u8* output, u32 nbytes) {
  for (u32 base = threadIdx.x; base < nbytes; base += JUMPS_IN_FLIGHT * THREADS) {
    u32 own[JUMPS_IN_FLIGHT], all = IS_RESOLVED;
#pragma unroll
    for (int i = 0; i < JUMPS_IN_FLIGHT; i++) all &= own[i] = cells[base + i * THREADS];
    while (!all) {
      all = IS_RESOLVED;
#pragma unroll
      for (int i = 0; i < JUMPS_IN_FLIGHT; i++) {
        if (!(own[i] & IS_RESOLVED)) own[i] = cells[own[i]];
      }
#pragma unroll
      for (int i = 0; i < JUMPS_IN_FLIGHT; i++) {
        cells[base + i * THREADS] = own[i];
        all &= own[i];
      }
    }
#pragma unroll
    for (int i = 0; i < JUMPS_IN_FLIGHT; i++)
      if (base + i * THREADS < nbytes) output[base + i * THREADS] = u8(own[i]);
  }
}

// Makes a tile's `nbytes` of output. This thread's elements begin at `own_starts` in that.
__device__ __forceinline__ void write_elements(SharedState& state, const u8* input, u8* output, u32 nbytes,
                                               const u32 (&own_starts)[MAX_OWN_ELEMENTS]) {
  const bool has_word = threadIdx.x < WINDOW / 32;
  u32 elements_before = 0;
  for (u32 first = 0; first < nbytes; first += WINDOW) {
    if (has_word) state.starts[threadIdx.x].x = 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < MAX_OWN_ELEMENTS; i++) {
      const u32 byte = own_starts[i] - first;
      if (byte < WINDOW) atomicOr(&state.starts[byte / 32].x, 1u << byte % 32);
    }
    __syncthreads();
    const u32 before = sum_before<u32>(state, has_word ? __popc(state.starts[threadIdx.x].x) : 0);
    if (has_word) state.starts[threadIdx.x].y = elements_before + before;
    elements_before += state.total;
    __syncthreads();
    const u32 window_bytes = min(nbytes - first, u32(WINDOW));
    fill_cells(state, input + first, output + first, window_bytes, input);
    __syncthreads();
    resolve_cells(state.cells, output + first, window_bytes);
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
  const u32 after = limit + threadIdx.x;  // The last header may reach beyond the tile.
  if (threadIdx.x < TILE_SLACK) ((u8*)state.tile)[after] = after < input_bytes ? input[after] : 0;
  u8 bytes[SEGMENT];
#pragma unroll
  for (int i = 0; i < SEGMENT; i++) bytes[i] = input[min(threadIdx.x + i * THREADS, limit - 1)];
#pragma unroll
  for (int i = 0; i < SEGMENT; i++)
    if (threadIdx.x + i * THREADS < limit) ((u8*)state.tile)[threadIdx.x + i * THREADS] = bytes[i];
  __syncthreads();

  // Read this thread's elements. Until the sum below, their places count from its first.
  const u32 end = min((threadIdx.x + 1) * SEGMENT, limit);
  u32 at = find_first_element(state, limit), own_count = 0, own_bytes = 0;
  u32 starts[MAX_OWN_ELEMENTS], sources[MAX_OWN_ELEMENTS];
  bool is_sound = true;
#pragma unroll
  for (int i = 0; i < MAX_OWN_ELEMENTS; i++) {
    starts[i] = NO_ELEMENT;
    if (at >= end) continue;
    const Element element = parse_in_tile(state, at);
    is_sound &= element.is_literal || (element.distance > 0 && element.distance < IS_LITERAL);
    starts[i] = own_bytes;
    sources[i] = element.is_literal ? LITERAL_BIAS + at + element.header_bytes - own_bytes : element.distance;
    own_count++;
    own_bytes += element.length;
    at += element.stored_bytes();
    if (at >= limit) state.consumed = at;
  }

  // One sum counts both the elements and their output.
  constexpr int COUNT_BITS = 12;
  const i64 before = sum_before(state, i64(own_bytes) << COUNT_BITS | own_count);
  const i64 tile_output = state.total >> COUNT_BITS;
  const u32 elements_before = before % (1 << COUNT_BITS), bytes_before = before >> COUNT_BITS;
  const u32 consumed = state.consumed;
  if (consumed > input_bytes || tile_output > output_bytes - progress.produced) return false;
#pragma unroll
  for (int i = 0; i < MAX_OWN_ELEMENTS; i++) {
    if (i >= own_count) continue;
    const bool is_literal = sources[i] & IS_LITERAL;
    starts[i] += bytes_before;
    is_sound &= is_literal || sources[i] <= progress.produced + starts[i];
    state.sources[elements_before + i] = is_literal ? sources[i] - bytes_before : sources[i];
  }
  if (!__syncthreads_and(is_sound)) return false;

  write_elements(state, input, output + progress.produced, tile_output, starts);
  progress.consumed += consumed;
  progress.produced += tile_output;
  return true;
}

// Copies the next element if it is a long literal within bounds, as noise is stored. Says whether it did.
__device__ __forceinline__ bool copy_long_literal(const u8* stream, u32 stream_bytes, u8* output, u32 output_bytes,
                                                  Progress& progress) {
  const u32 input_bytes = stream_bytes - progress.consumed;
  if (input_bytes < LONG_LITERAL) return false;
  u64 header = 0;
#pragma unroll
  for (int i = 0; i < 5; i++) header |= u64(stream[progress.consumed + i]) << 8 * i;
  const Element element = parse(header);
  const bool fits = element.stored_bytes() <= input_bytes && element.length <= output_bytes - progress.produced;
  if (element.length < LONG_LITERAL || !fits) return false;
  const u8* source = stream + progress.consumed + element.header_bytes;
  u8* target = output + progress.produced;
  for (u32 base = threadIdx.x; base < element.length; base += LOADS_IN_FLIGHT * THREADS) {
    u8 bytes[LOADS_IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; i++) bytes[i] = source[min(base + i * THREADS, element.length - 1)];
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; i++)
      if (base + i * THREADS < element.length) target[base + i * THREADS] = bytes[i];
  }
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
