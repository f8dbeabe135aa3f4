// Uniform draws. Each is found with no knowledge of the others, so a thread can take an edge.
#pragma once
#include "structs.cuh"

constexpr int MAX_TRACED_FANOUT = 64, FEISTEL_ROUNDS = 8;

// Returns how many edges a target gets, given how many are eligible.
__device__ __forceinline__ i64 draw_count(const DrawRule& rule, i64 eligible) {
  if (rule.fanout < 0 || !eligible) return eligible;
  return rule.replace ? rule.fanout : min(rule.fanout, eligible);
}

__device__ __forceinline__ i64 random_below(u64 rng_key, i64 slot, i64 bound) {
  return __umul64hi(fold(rng_key, slot), bound);
}

// Returns what a Fisher-Yates shuffle would put at `slot`, found by undoing the swaps before it.
__device__ __forceinline__ i64 traced(u64 rng_key, int slot, i64 degree) {
  i64 position = slot + random_below(rng_key, slot, degree - slot);
  for (int earlier = slot - 1; earlier >= 0; earlier--)
    if (earlier + random_below(rng_key, earlier, degree - earlier) == position) position = earlier;
  return position;
}

// Applies a Feistel permutation of a power of four, again and again, until it gives an index below `degree`.
__device__ __forceinline__ i64 permuted(u64 rng_key, i64 slot, i64 degree) {
  const int half = (65 - __clzll(degree - 1)) / 2;
  const u64 mask = (1ull << half) - 1;
  do {
    u64 left = slot >> half, right = slot & mask;
#pragma unroll 1
    for (int round = 0; round < FEISTEL_ROUNDS; round++) {
      const u64 mixed = left ^ fold(rng_key, right * FEISTEL_ROUNDS + round) & mask;
      left = right;
      right = mixed;
    }
    slot = left << half | right;
  } while (slot >= degree);
  return slot;
}

// Returns the index, among a target's edges, of its draw number `slot`.
__device__ __forceinline__ i64 uniform_draw(const DrawRule& rule, u64 rng_key, i64 slot, i64 degree) {
  if (rule.fanout < 0) return slot;
  if (rule.replace) return random_below(rng_key, slot, degree);
  if (degree <= rule.fanout) return slot;
  return rule.fanout <= MAX_TRACED_FANOUT ? traced(rng_key, slot, degree) : permuted(rng_key, slot, degree);
}
