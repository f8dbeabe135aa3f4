// Draws up to 32 distinct edges in one pass. A warp keeps the best so far, one in each lane.
#pragma once
#include "groups.cuh"
#include "target.cuh"

// An edge's number counts from 1. Of equal keys the later wins, so any edge beats no edge.
struct Entry {
  i64 key = MOST;
  u32 number = 0;

  __device__ bool beats(const Entry& other) const { return key < other.key || (key == other.key && number > other.number); }
  __device__ Entry in_lane(int lane) const { return {__shfl_sync(ALL_LANES, key, lane), __shfl_sync(ALL_LANES, number, lane)}; }
};

// In order, from lane 0. Only the first `count` matter.
struct Leaders {
  int count;
  Entry own, last;

  // Each lane offers one. The best go first, as far as half a key tells, so that few others get in.
  __device__ void admit(const Entry& offered) {
    const int rough = offered.key >> 32;
    for (bool waits = true; __any_sync(ALL_LANES, waits = waits && offered.beats(last));) {
      const int least = __reduce_min_sync(ALL_LANES, waits ? rough : int(MOST >> 32));
      const int lane = __ffs(__ballot_sync(ALL_LANES, waits && rough == least)) - 1;
      const Entry next = offered.in_lane(lane), ahead = own.in_lane(Warp::lane() - 1);
      waits = waits && Warp::lane() != lane;
      if (next.beats(own)) own = Warp::lane() && next.beats(ahead) ? ahead : next;
      last = own.in_lane(count - 1);
    }
  }
};

// From the last edge down, because edges often come in order of time and the latest are wanted.
template <typename G>
__device__ void draw_leaders(const Target& target, int count, i64* places) {
  constexpr int AT_ONCE = 4;
  Leaders leaders{count};
  for (i64 top = target.degree - 1 - G::lane(); top + Warp::lane() >= 0; top -= AT_ONCE * G::SIZE) {
    Target::Edge edges[AT_ONCE];
#pragma unroll
    for (int k = 0; k < AT_ONCE; k++)
      if (const i64 j = top - k * G::SIZE; j >= 0) edges[k] = target.edge(j);
    u32 hopeful = 0;
#pragma unroll
    for (int k = 0; k < AT_ONCE; k++)
      if (const i64 j = top - k * G::SIZE; j >= 0)
        if (const double weight = target.weight(edges[k]))
          hopeful |= target.may_reach(j, edges[k], weight, leaders.last.key) << k;
    for (u32 rounds = __reduce_or_sync(ALL_LANES, hopeful); rounds; rounds &= rounds - 1) {
      const int k = __ffs(rounds) - 1;
      Target::Edge edge = edges[0];
#pragma unroll
      for (int other = 1; other < AT_ONCE; other++)
        if (other == k) edge = edges[other];
      const i64 j = top - k * G::SIZE;
      leaders.admit(hopeful >> k & 1 ? Entry{target.key(j, edge, target.weight(edge)), u32(j + 1)} : Entry{});
    }
  }
  if constexpr (G::SIZE > 32) {
    __shared__ i64 keys[THREADS];
    __shared__ u32 numbers[THREADS];
    G::meet();
    keys[threadIdx.x] = leaders.own.key, numbers[threadIdx.x] = leaders.own.number;
    G::meet();
    if (threadIdx.x >= 32) return;
    for (int other = threadIdx.x + 32; other < THREADS; other += 32) leaders.admit({keys[other], numbers[other]});
  }
  int slot = 0;
  for (int lane = 0; lane < count; lane++) slot += __shfl_sync(ALL_LANES, leaders.own.number, lane) < leaders.own.number;
  if (Warp::lane() < count) places[slot] = target.start + leaders.own.number - 1;
}
