// Runs a pipeline twice: to count the rows that come out of each tile, and then to write them.
//
// A warp takes a tile, 32 rows in each of 32 rounds. `visit` takes one row through the pipeline,
// and adds 1 to `position` for each row that comes out.
#pragma once
#include "pipeline.cuh"

constexpr int ROUNDS = 32, TILE = 32 * ROUNDS;

struct SelectJob {
  i64 rows, writes;
  u32* passed;       // a bit for each row, set if it gives any; null if each row gives one
  i64* tile_totals;  // the counts, which are prefix sums by the time of writing
  i64* failed;
};

template <typename Pipeline>
__device__ __forceinline__ void count_tile(const Pipeline& pipeline, const SelectJob& job, i64 tile, bool& failed) {
  const int lane = threadIdx.x % 32;
  i64 count = 0;
  u32 own_round = 0;
#pragma unroll 1
  for (int round = 0; round < ROUNDS; round++) {
    const i64 row = tile * TILE + 32 * round + lane, before = count;
    if (row < job.rows) pipeline.template visit<false>(row, failed, count);
    const u32 passed = __ballot_sync(ALL_LANES, count > before);
    if (lane == round) own_round = passed;
  }
  job.passed[tile * ROUNDS + lane] = own_round;
  count = warp_inclusive_sum(count);
  if (lane == 31) job.tile_totals[tile] = count;
}

// Gives the place of a word's set bit that has `skipped` set bits below it.
__device__ __forceinline__ int place_of_bit(u32 word, int skipped) {
  int place = 0;
#pragma unroll
  for (int width = 16; width; width /= 2) {
    const int below = __popc(word >> place & (1u << width) - 1);
    if (skipped >= below) {
      skipped -= below;
      place += width;
    }
  }
  return place;
}

// The lanes share out the rows that passed, so that few idle however few those are.
template <typename Pipeline>
__device__ __forceinline__ void write_tile(const Pipeline& pipeline, const SelectJob& job, i64 tile, bool& failed) {
  const int lane = threadIdx.x % 32;
  const i64 rows_left = job.rows - tile * TILE - 32 * lane;
  const u32 existing = rows_left >= 32 ? ALL_LANES : (1u << max(rows_left, 0ll)) - 1;
  const u32 own_round = job.passed ? job.passed[tile * ROUNDS + lane] : existing;
  const int through = warp_inclusive_sum(__popc(own_round)), before = through - __popc(own_round);
  const int total = __shfl_sync(ALL_LANES, through, 31);
  i64 next_position = job.passed ? job.tile_totals[tile] : tile * TILE;
#pragma unroll 1
  for (int first = 0; first < total; first += 32) {
    const int wanted = first + lane;
    int round = 0;
#pragma unroll
    for (int step = 16; step; step /= 2)
      if (__shfl_sync(ALL_LANES, before, round + step) <= wanted) round += step;
    const int skipped = wanted - __shfl_sync(ALL_LANES, before, round);
    const i64 row = tile * TILE + 32 * round + place_of_bit(__shfl_sync(ALL_LANES, own_round, round), skipped);

    i64 position = next_position + wanted;
    if constexpr (Pipeline::MAY_REPEAT) {
      i64 count = 0;
      if (wanted < total) pipeline.template visit<false>(row, failed, count);
      const i64 counted = warp_inclusive_sum(count);
      position = next_position + counted - count;
      next_position += __shfl_sync(ALL_LANES, counted, 31);
    }
    if (wanted < total) pipeline.template visit<true>(row, failed, position);
  }
}

template <typename Pipeline>
__device__ __forceinline__ void select_rows(const Pipeline& pipeline, const SelectJob& job) {
  const i64 tile = thread_number() / 32;
  if (tile * TILE >= job.rows) return;
  bool failed = false;
  if (job.writes) write_tile(pipeline, job, tile, failed);
  else count_tile(pipeline, job, tile, failed);
  if (failed) *job.failed = 1;
}
