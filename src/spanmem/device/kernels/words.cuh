// Integer names, thread numbers and warp-level sums shared by all kernels.
#pragma once

#include "integers.cuh"

constexpr u32 ALL_LANES = 0xffffffffu;

__device__ __forceinline__ i64 thread_number() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

template <typename T>
__device__ __forceinline__ T warp_inclusive_sum(T value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    T below = __shfl_up_sync(ALL_LANES, value, step);
    if (threadIdx.x % 32 >= step) value += below;
  }
  return value;
}

// The sum over the threads before this one. All of the block calls it. `warp_sums` has a cell for
// each warp, and the block must pass a barrier before it writes there again.
template <typename T>
__device__ __forceinline__ T block_exclusive_sum(T value, T* warp_sums) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const T through = warp_inclusive_sum(value);
  if (lane == 31) warp_sums[warp] = through;
  __syncthreads();
  const T before = warp_inclusive_sum(lane < warp ? warp_sums[lane] : T(0));
  return __shfl_sync(ALL_LANES, before, 31) + through - value;
}

struct BlockSums { i64 before, total; };

// Sums a value over the threads before this one, and over all. All of the block calls it.
__device__ __forceinline__ BlockSums block_sums(i64 value) {
  __shared__ i64 warp_sums[32], total;
  const i64 before = block_exclusive_sum(value, warp_sums);
  if (threadIdx.x == blockDim.x - 1) total = before + value;
  __syncthreads();
  return {.before = before, .total = total};
}
