// The arguments of the kernels. structs.py describes them.
#pragma once
#include "../../../store/kernels/rows/rows.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32;

enum Fault { BAD_SEED, BAD_SEED_TIME, BAD_OFFSETS, BAD_NEIGHBOUR, BAD_WEIGHT, BAD_DEGREE };

struct Column {
  Rows rows;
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

struct Edges { i64 places, targets, sources; Column offsets, neighbours, ids, weights, times; i64 real_times; };
struct Rule { i64 fanout, salt, replace, last, real_limits, strict; u64 whole_window; double real_window; };
struct Targets { const i64* ids; const u32* batch; const i64 *start, *stop, *limits, *seeds; i64 seed_step; const i64 *spans, *real_limits, *link_keys; };
struct LinkTable { const i64* keys; i64 size; };
struct Nodes { i64* ids; u32 *batch, *marks; u64* keys; i64 slots, span; };
struct Drawn { i64* size; i64 capacity; u32 *slots, *cols; i64* ids; const i64* before; i64* after; };
struct Scratch { i64 *faults, *sums; u32* takes; };
struct Hop { Edges edges; Rule rule; Targets targets; Nodes nodes; Drawn drawn; Scratch scratch; const LinkTable* excluded; };
struct Seeds { const u8* ids; i64 width; const i64* times; i64 first, seed; };
struct Bed { i64 *faults, *size, *seed, *limits; i64 real_limits; };
struct Piece { const i64* size; const u8* items; i64 width; const u32* marks; };

struct Span {
  i64 start, stop;
  __device__ i64 size() const { return stop - start; }
};

__device__ __forceinline__ i64 count_in(const i64* cell) { return max(*cell, 0ll); }
