// Uniform draws. Each is found with no knowledge of the others, so a thread can take an edge.
#pragma once
#include "structs.cuh"

constexpr int MOST_TRACED = 64, FEISTEL_ROUNDS = 8;

// How many edges a target gets, of those that it may.
__device__ __forceinline__ i64 taken(const Rule& rule, i64 eligible) {
  if (rule.fanout < 0 || !eligible) return eligible;
  return rule.replace ? rule.fanout : min(rule.fanout, eligible);
}

__device__ __forceinline__ i64 below(u64 stream, i64 slot, i64 bound) { return __umul64hi(fold(stream, slot), bound); }

// What a Fisher-Yates shuffle would put at `slot`, found by undoing the swaps before it.
__device__ __forceinline__ i64 traced(u64 stream, int slot, i64 degree) {
  i64 place = slot + below(stream, slot, degree - slot);
  for (int earlier = slot - 1; earlier >= 0; earlier--)
    if (earlier + below(stream, earlier, degree - earlier) == place) place = earlier;
  return place;
}

// A keyed permutation of a power of four, applied until it gives a place below `degree`.
__device__ __forceinline__ i64 permuted(u64 stream, i64 slot, i64 degree) {
  const int half = (65 - __clzll(degree - 1)) / 2;
  const u64 mask = (1ull << half) - 1;
  do {
    u64 left = slot >> half, right = slot & mask;
#pragma unroll 1
    for (int round = 0; round < FEISTEL_ROUNDS; round++) {
      const u64 mixed = left ^ fold(stream, right * FEISTEL_ROUNDS + round) & mask;
      left = right, right = mixed;
    }
    slot = left << half | right;
  } while (slot >= degree);
  return slot;
}

__device__ __forceinline__ i64 uniform_draw(const Rule& rule, u64 stream, i64 slot, i64 degree) {
  if (rule.fanout < 0) return slot;
  if (rule.replace) return below(stream, slot, degree);
  if (degree <= rule.fanout) return slot;
  return rule.fanout <= MOST_TRACED ? traced(stream, slot, degree) : permuted(stream, slot, degree);
}
