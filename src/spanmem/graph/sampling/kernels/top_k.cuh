// Draws up to 32 distinct edges in one pass. A warp keeps the best so far, one in each lane.
#pragma once
#include "thread_groups.cuh"
#include "target_edges.cuh"

// An edge with its key. Its number counts from 1. Of equal keys the later wins, so any edge beats no edge.
struct Candidate {
  i64 key = I64_MAX;
  u32 number = 0;

  __device__ bool beats(const Candidate& other) const {
    return key < other.key || (key == other.key && number > other.number);
  }
  __device__ Candidate in_lane(int lane) const {
    return {.key = __shfl_sync(ALL_LANES, key, lane), .number = __shfl_sync(ALL_LANES, number, lane)};
  }
};

// A warp's best candidates, in order from lane 0. Only the first `count` matter, and `last` is the worst of those.
struct WarpTopK {
  int count;
  Candidate own, last;

  // Inserts each lane's candidate if it is good enough. The best go first, judged by the upper half of their keys,
  // so that few others get in.
  __device__ void admit(const Candidate& offered) {
    const int rough = offered.key >> 32;
    for (bool waits = true; __any_sync(ALL_LANES, waits = waits && offered.beats(last));) {
      const int least = __reduce_min_sync(ALL_LANES, waits ? rough : int(I64_MAX >> 32));
      const int lane = __ffs(__ballot_sync(ALL_LANES, waits && rough == least)) - 1;
      const Candidate next = offered.in_lane(lane), ahead = own.in_lane(Warp::lane() - 1);
      waits = waits && Warp::lane() != lane;
      if (next.beats(own)) own = Warp::lane() && next.beats(ahead) ? ahead : next;
      last = own.in_lane(count - 1);
    }
  }
};

// Writes the positions of the `count` edges with the smallest keys, in the order of the edges.
// It reads from the last edge down, because edges often come in order of time and the latest are wanted.
template <typename G>
__device__ void draw_top_k(const TargetEdges& target, int count, i64* positions) {
  constexpr int AT_ONCE = 4;
  WarpTopK best{.count = count};
  for (i64 top = target.degree - 1 - G::lane(); top + Warp::lane() >= 0; top -= AT_ONCE * G::SIZE) {
    TargetEdges::Edge edges[AT_ONCE];
#pragma unroll
    for (int k = 0; k < AT_ONCE; k++)
      if (const i64 j = top - k * G::SIZE; j >= 0) edges[k] = target.edge(j);
    u32 hopeful = 0;
#pragma unroll
    for (int k = 0; k < AT_ONCE; k++)
      if (const i64 j = top - k * G::SIZE; j >= 0)
        if (const double weight = target.weight(edges[k]))
          hopeful |= target.may_reach(j, edges[k], weight, best.last.key) << k;
    for (u32 rounds = __reduce_or_sync(ALL_LANES, hopeful); rounds; rounds &= rounds - 1) {
      const int k = __ffs(rounds) - 1;
      TargetEdges::Edge edge = edges[0];
#pragma unroll
      for (int other = 1; other < AT_ONCE; other++)
        if (other == k) edge = edges[other];
      const i64 j = top - k * G::SIZE;
      best.admit(hopeful >> k & 1 ? Candidate{.key = target.key(j, edge, target.weight(edge)), .number = u32(j + 1)}
                                  : Candidate{});
    }
  }
  if constexpr (G::SIZE > 32) {
    __shared__ i64 keys[THREADS];
    __shared__ u32 numbers[THREADS];
    G::sync();
    keys[threadIdx.x] = best.own.key;
    numbers[threadIdx.x] = best.own.number;
    G::sync();
    if (threadIdx.x >= 32) return;
    for (int other = threadIdx.x + 32; other < THREADS; other += 32)
      best.admit({.key = keys[other], .number = numbers[other]});
  }
  int slot = 0;
  for (int lane = 0; lane < count; lane++) slot += __shfl_sync(ALL_LANES, best.own.number, lane) < best.own.number;
  if (Warp::lane() < count) positions[slot] = target.start + best.own.number - 1;
}
