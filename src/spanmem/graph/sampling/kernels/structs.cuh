// The arguments of the sampler's kernels. structs.py has the same fields, and describes them.
#pragma once
#include "../../../store/kernels/rows/rows.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32;

enum SampleFault { BAD_SEED, BAD_SEED_TIME, BAD_OFFSETS, BAD_NEIGHBOUR, BAD_WEIGHT, BAD_DEGREE };

struct EdgeColumn {
  StridedRows rows;
  i64 shift;

  __device__ explicit operator bool() const { return rows.stride; }
  __device__ i64 integer(i64 i) const {
    const u8* item = row_at(rows, i + shift);
    return rows.stride == 8 ? *(const i64*)item : *(const int*)item;
  }
  __device__ u64 word(i64 i) const {
    const u8* item = row_at(rows, i + shift);
    return rows.stride == 8 ? *(const u64*)item : *(const u32*)item;
  }
};

struct CsrEdges {
  i64 num_edges, num_targets, num_sources;
  EdgeColumn offsets, neighbours, edge_ids, weights, times;
  i64 float_times;
};

struct DrawRule {
  i64 fanout, salt, replace, last, float_seed_times, strict;
  u64 int_window;
  double float_window;
};

struct HopTargets {
  const i64* ids;
  const u32* batch;
  const i64 *start, *stop, *seed_times, *rng_seeds;
  i64 rng_seed_stride;
  const i64 *edge_ranges, *float_seed_times, *link_keys;
};

struct LinkTable {
  const i64* keys;
  i64 size;
};

struct NodeTable {
  i64* ids;
  u32 *batch, *marks;
  u64* keys;
  i64 num_slots, id_bound;
};

struct DrawnEdges {
  i64* size;
  i64 capacity;
  u32 *slots, *cols;
  i64* edge_ids;
  const i64* nodes_before;
  i64* nodes_after;
};

struct HopScratch {
  i64 *faults, *block_sums;
  u32* draw_counts;
};

struct Hop {
  CsrEdges edges;
  DrawRule rule;
  HopTargets targets;
  NodeTable nodes;
  DrawnEdges drawn;
  HopScratch scratch;
  const LinkTable* excluded;
};

struct SeedArray {
  const u8* ids;
  i64 width;
  const i64* times;
  i64 first, rng_seed;
};

struct SeedOutputs {
  i64 *faults, *size, *rng_seed, *seed_times;
  i64 float_seed_times;
};

struct OutputSegment {
  const i64* size;
  const u8* items;
  i64 width;
  const u32* marks;
};

struct IndexRange {
  i64 start, stop;
  __device__ i64 size() const { return stop - start; }
};

// Reads a cell that holds a count. One that was never written holds -1, which means 0.
__device__ __forceinline__ i64 read_count(const i64* cell) { return max(*cell, 0ll); }
