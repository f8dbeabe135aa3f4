// Reductions and scans over a group of threads: a warp, or the whole block. All its threads must make the same calls.
#pragma once
#include "structs.cuh"

template <int N>
struct ThreadGroup {
  static constexpr int SIZE = N, BITS = N == 32 ? 5 : 8;

  __device__ static int lane() { return threadIdx.x % N; }
  __device__ static void sync() { if (N == 32) __syncwarp(); else __syncthreads(); }

  // Reduces the threads' values, and returns the result to all of them.
  template <typename Op>
  __device__ static i64 all(i64 value, Op op) {
#pragma unroll
    for (int step = 16; step; step /= 2) value = op(value, __shfl_xor_sync(ALL_LANES, value, step));
    if (N == 32) return value;
    const i64* found = by_warp(value);
    value = found[0];
#pragma unroll
    for (int warp = 1; warp < WARPS; warp++) value = op(value, found[warp]);
    return value;
  }
  __device__ static i64 sum(i64 value) { return all(value, [](i64 a, i64 b) { return a + b; }); }
  __device__ static i64 least(i64 value) { return all(value, [](i64 a, i64 b) { return min(a, b); }); }
  __device__ static i64 most(i64 value) { return all(value, [](i64 a, i64 b) { return max(a, b); }); }

  // Returns the exclusive prefix sum of the threads' values, and sets their total.
  template <typename T>
  __device__ static T sum_before(T value, T& total) {
    const T through = warp_inclusive_sum(value);
    T before = through - value;
    total = __shfl_sync(ALL_LANES, through, 31);
    if (N == 32) return before;
    const i64* found = by_warp(total);
    total = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) {
      if (warp < threadIdx.x / 32) before += T(found[warp]);
      total += T(found[warp]);
    }
    return before;
  }

 private:
  __device__ static const i64* by_warp(i64 value) {
    __shared__ i64 values[WARPS];
    __syncthreads();
    if (threadIdx.x % 32 == 0) values[threadIdx.x / 32] = value;
    __syncthreads();
    return values;
  }
};

using Warp = ThreadGroup<32>;
using Block = ThreadGroup<THREADS>;

// Returns this block's items. Each block has consecutive ones, so that a prefix sum over blocks keeps their order.
__device__ __forceinline__ IndexRange block_share(i64 start, i64 stop) {
  const i64 each = (u32(stop - start) + gridDim.x - 1) / gridDim.x;
  return {.start = min(start + blockIdx.x * each, stop), .stop = min(start + (blockIdx.x + 1) * each, stop)};
}

// Adds up the sums that the last kernel's blocks left. It returns that of the blocks before this one, and sets the
// total.
__device__ __forceinline__ i64 blocks_before(const i64* sums, i64& total) {
  i64 before = 0, every = 0;
  for (int block = threadIdx.x; block < gridDim.x; block += THREADS) {
    every += sums[block];
    if (block < blockIdx.x) before += sums[block];
  }
  total = Block::sum(every);
  return Block::sum(before);
}

// Returns the index of the last of `count` rising values that is at most `value`. The first must be.
__device__ __forceinline__ int last_up_to(const i64* values, int count, i64 value) {
  int low = 0;
  for (int left = count; left > 1; left -= left / 2)
    if (values[low + left / 2] <= value) low += left / 2;
  return low;
}
