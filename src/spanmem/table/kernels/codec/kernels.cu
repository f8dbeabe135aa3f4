// Frame of reference and bit packing; pieces.py gives the format. A block takes a segment at a
// time, and passes it through shared memory in tiles, so that it both reads and writes in runs.
#include "../offsets.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32, EACH = 8, TILE = THREADS * EACH;
constexpr int HEADER_BYTES = 16, MAX_BITS = 56;
constexpr i64 GREATEST = 0x7fffffffffffffff, LEAST = -GREATEST - 1;

struct __align__(16) Segment {
  u8* plain;
  u8* coded;
  i64 count, width;
  i64 is_offsets;  // 1 or 0. Offsets are coded as the steps between them, after a header with the first.
  // `measure` has no frame yet, and returns its results in the frame's two words.
  union { i64 bits, greatest; };
  union { i64 base, least; };
  i64 extra;  // the null mask for `measure`, and for `unpack` what to add to offsets

  // The first offset has no step before it.
  __device__ i64 first_coded() const { return is_offsets; }
  __device__ Offsets offsets() const { return {.data = plain, .width = width}; }
  __device__ i64 header_bytes() const { return HEADER_BYTES * is_offsets; }
};

// The table may be across the bus, so the block reads a row once.
__device__ __forceinline__ Segment fetch(const Segment* from) {
  __shared__ Segment segment;
  __syncthreads();
  if (threadIdx.x < 8) ((i64*)&segment)[threadIdx.x] = ((const i64*)from)[threadIdx.x];
  __syncthreads();
  return segment;
}

// Calls `body` with a reader of the segment's values; of wide ones, the lowest word.
template <typename Body>
__device__ __forceinline__ void with_values(const Segment& segment, Body body) {
  const u8* at = segment.plain;
  const int words = segment.width / 8;
  auto lengths = [&](auto* offsets) { body([=](int i) { return i64(offsets[i] - offsets[i - 1]); }); };
  if (segment.is_offsets) with_offsets(segment.offsets(), lengths);
  else if (segment.width == 1) body([=](int i) { return i64(((const signed char*)at)[i]); });
  else if (segment.width == 2) body([=](int i) { return i64(((const short*)at)[i]); });
  else if (segment.width == 4) body([=](int i) { return i64(((const int*)at)[i]); });
  else body([=](int i) { return ((const i64*)at)[i * words]; });
}

// Finds each segment's `least` and `greatest` value.
extern "C" __global__ void __launch_bounds__(THREADS) measure(Segment* segments, i64 count) {
  __shared__ i64 lows[WARPS], highs[WARPS];
  for (i64 s = blockIdx.x; s < count; s += gridDim.x) {
    const Segment segment = fetch(segments + s);
    const u8* mask = (const u8*)segment.extra;
    const int words = segment.width / 8, n = segment.count;
    i64 low = GREATEST, high = LEAST, excess = 0;
    with_values(segment, [&](auto value_at) {
#pragma unroll 4
      for (int i = segment.first_coded() + threadIdx.x; i < n; i += THREADS) {
        const i64 value = value_at(i);
        if (mask && !mask[i]) continue;
        low = min(low, value);
        high = max(high, value);
        for (int w = 1; w < words; w++)
          excess |= ((const i64*)segment.plain)[i * words + w] ^ value >> 63;
      }
    });
    if (excess) {
      low = LEAST;
      high = GREATEST;
    }
    for (int step = 16; step; step /= 2) {
      low = min(low, __shfl_xor_sync(ALL_LANES, low, step));
      high = max(high, __shfl_xor_sync(ALL_LANES, high, step));
    }
    if (threadIdx.x % 32 == 0) {
      lows[threadIdx.x / 32] = low;
      highs[threadIdx.x / 32] = high;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      for (int w = 1; w < WARPS; w++) {
        low = min(low, lows[w]);
        high = max(high, highs[w]);
      }
      segments[s].greatest = high;
      segments[s].least = low;
    }
  }
}

// A thread stages some values, and then assembles some of the 32-bit words that they make.
extern "C" __global__ void __launch_bounds__(THREADS) pack(const Segment* segments, i64 count) {
  __shared__ u64 deltas[TILE + TILE / 16];
  const auto cell = [](int i) { return i + i / 16; };  // or threads would meet in one bank
  for (i64 s = blockIdx.x; s < count; s += gridDim.x) {
    const Segment segment = fetch(segments + s);
    const int bits = segment.bits, n = segment.count;
    if (segment.is_offsets && threadIdx.x == 0) *(i64*)segment.coded = offset_at(segment.offsets(), 0);
    u32* words = (u32*)(segment.coded + segment.header_bytes());
    for (int start = 0; bits && start < n; start += TILE, words += TILE / 32 * bits) {
      with_values(segment, [&](auto value_at) {
#pragma unroll
        for (int k = 0; k < EACH; k++) {
          const int own = k * THREADS + threadIdx.x, i = start + own;
          const u64 delta = i >= segment.first_coded() && i < n ? u64(value_at(i)) - segment.base : 0;
          deltas[cell(own)] = delta >> bits ? 0 : delta;
        }
      });
      __syncthreads();
      for (int w = threadIdx.x; 32 * w < min(n - start, TILE) * bits; w += THREADS) {
        int i = 32 * w / bits;
        u32 word = deltas[cell(i)] >> (32 * w - i * bits);
        i++;
        for (int at = i * bits - 32 * w; at < 32; at += bits) {
          word |= deltas[cell(i)] << at;
          i++;
        }
        words[w] = word;
      }
      __syncthreads();
    }
  }
}

constexpr int STAGE_BYTES = TILE * MAX_BITS / 8;

__device__ __forceinline__ u64 delta_at(const u32* words, int i, int bits) {
  const u32* at = words + i * bits / 32;
  const int shift = i * bits % 32;
  u64 delta = __funnelshift_r(at[0], at[1], shift);
  if (bits > 32) delta |= u64(__funnelshift_r(at[1], at[2], shift)) << 32;
  return delta & (1ull << bits) - 1;
}

// Each warp sums a run of the tile, so that its stores are runs too. Gives the tile's total.
__device__ __forceinline__ i64 store_offsets(
    const u32* words, const Segment& segment, int first, int n, i64 before, Offsets offsets) {
  __shared__ i64 totals[WARPS];
  const int warp = threadIdx.x / 32, start = first + warp * 32 * EACH + threadIdx.x % 32;
  i64 sums[EACH], own = 0, all = 0;
#pragma unroll
  for (int k = 0; k < EACH; k++) {
    const int i = start + 32 * k;
    sums[k] = own + warp_inclusive_sum<i64>(i < n ? segment.base + delta_at(words, i, segment.bits) : 0);
    own = __shfl_sync(ALL_LANES, sums[k], 31);
  }
  __syncthreads();
  if (threadIdx.x % 32 == 0) totals[warp] = own;
  __syncthreads();
  for (int w = 0; w < WARPS; w++) {
    before += w < warp ? totals[w] : 0;
    all += totals[w];
  }
#pragma unroll
  for (int k = 0; k < EACH; k++)
    if (start + 32 * k < n) store_offset(offsets, start + 32 * k, before + sums[k]);
  return all;
}

// The source may be across the bus. So as many tiles as fit are fetched at once, in whole lines.
extern "C" __global__ void __launch_bounds__(THREADS) unpack(const Segment* segments, i64 count) {
  __shared__ uint4 stage[STAGE_BYTES / 16 + 1];
  const u32* words = (const u32*)stage;
  for (i64 s = blockIdx.x; s < count; s += gridDim.x) {
    const Segment segment = fetch(segments + s);
    const int bits = segment.bits, step = MAX_BITS / max(bits, 1) * TILE, wide = segment.width / 8;
    const u8* coded = segment.coded + segment.header_bytes();
    i64 before = segment.is_offsets ? *(const i64*)segment.coded + segment.extra - segment.base : 0;
    for (int start = 0; start < segment.count; start += step, coded += step / 8 * bits) {
      const int n = min(int(segment.count) - start, step), lines = (n * bits + 127) / 128;
      const int skew = u64(coded) % 128 / 16;
      __syncthreads();
#pragma unroll 4
      for (int at = threadIdx.x - skew; at < lines; at += THREADS)
        if (at >= 0) stage[at] = ((const uint4*)coded)[at];
      __syncthreads();
      u8* plain = segment.plain + start * segment.width;
      if (segment.is_offsets) {
        for (int first = 0; first < n; first += TILE)
          before += store_offsets(words, segment, first, n, before, {.data = plain, .width = segment.width});
        continue;
      }
      for (int i = threadIdx.x; i < n; i += THREADS) {
        const i64 value = segment.base + delta_at(words, i, bits), sign = value >> 63;
        if (segment.width == 1) plain[i] = value;
        else if (segment.width == 2) ((short*)plain)[i] = value;
        else if (segment.width == 4) ((int*)plain)[i] = value;
        else if (segment.width == 8) ((i64*)plain)[i] = value;
        else ((longlong2*)plain)[i * wide / 2] = {value, sign};
        if (segment.width == 32) ((longlong2*)plain)[2 * i + 1] = {sign, sign};
      }
    }
  }
}
