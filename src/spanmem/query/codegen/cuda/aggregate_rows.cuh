// Runs a pipeline into each block's table of groups, and writes a row for each group of each block.
#pragma once
#include "group_table.cuh"

struct Report { u64 groups, overfull, failed; };  // It starts as zeros.
struct AggregateJob { i64 rows; Report* report; };

template <typename Pipeline>
__device__ __forceinline__ void aggregate_rows(const Pipeline& pipeline, const AggregateJob& job) {
  __shared__ typename Pipeline::Groups groups;
  __shared__ u64 first_position;
  for (int i = threadIdx.x; i < sizeof(groups) / 4; i += blockDim.x) ((u32*)&groups)[i] = 0;
  __syncthreads();

  bool failed = false;
#pragma unroll 1
  for (i64 row = thread_number(); row < job.rows && !groups.is_overfull(); row += i64(gridDim.x) * blockDim.x)
    pipeline.visit(row, failed, groups);
  if (failed) job.report->failed = 1;
  __syncthreads();
  if (groups.is_overfull()) {
    job.report->overfull = 1;
    return;
  }

  if (!threadIdx.x) first_position = atomicAdd(&job.report->groups, u64(groups.group_count));
  __syncthreads();
  for (int group = threadIdx.x; group < groups.group_count; group += blockDim.x)
    pipeline.write(groups, group, first_position + group);
}
