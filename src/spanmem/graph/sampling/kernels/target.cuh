// A target's edges, as draws by weight or time, or around excluded links, see them.
#pragma once
#include "exclusion.cuh"

constexpr i64 MOST = 0x7FFFFFFFFFFFFFFFll, LEAST = -MOST - 1;

struct Target {
  const Hop& hop;
  const i64* node;
  i64 start, degree, limit;
  u64 stream;
  bool has_times, real_limit;
  ExcludedSources excluded;

  // As they are stored. Nothing waits for one until it is used, so several can be on their way.
  struct Edge { i64 time; u64 weight; i64 source; };

  __device__ Edge edge(i64 j) const {
    const Edges& edges = hop.edges;
    return {has_times ? i64(edges.times.word(start + j)) : 0,
            edges.weights ? edges.weights.word(start + j) : 0,
            excluded.count ? edges.neighbours.integer(start + j) : 0};
  }

  // 0 for an edge that may not be drawn.
  __device__ double weight(const Edge& edge) const {
    const Edges& edges = hop.edges;
    if (has_times && !is_in_time(edge.time)) return 0;
    if (excluded.count && excluded.has(edge.source)) return 0;
    if (!edges.weights) return 1;
    const double weight = edges.weights.rows.stride == 8 ? __longlong_as_double(edge.weight) : __uint_as_float(edge.weight);
    if (weight >= 0 && !isinf(weight)) return weight;
    hop.scratch.faults[BAD_WEIGHT] = *node;
    return 0;
  }
  __device__ double weight(i64 j) const { return j < degree ? weight(edge(j)) : 0; }

  // The edges with the smallest keys are drawn. By weight, a key is the time of an arrival.
  __device__ i64 key(i64 j, const Edge& edge, double weight) const {
    if (hop.rule.last || !hop.edges.weights) return unweighted_key(j, edge);
    return __double_as_longlong(-log(chance(j)) / weight);
  }

  // False only if its key is above `bound`. It needs no logarithm, since -log(u) > 1 - u.
  __device__ bool may_reach(i64 j, const Edge& edge, double weight, i64 bound) const {
    if (hop.rule.last || !hop.edges.weights) return unweighted_key(j, edge) <= bound;
    return bound == MOST || 1 - chance(j) <= __longlong_as_double(bound) * weight;
  }

 private:
  __device__ double chance(i64 j) const { return ((fold(stream, j) >> 12) + 0.5) * 0x1p-52; }

  __device__ i64 unweighted_key(i64 j, const Edge& edge) const {
    if (!hop.rule.last) return fold(stream, j) >> 1;
    return ~(hop.edges.real_times && edge.time < 0 ? LEAST - edge.time : edge.time);
  }

  // Integers are compared exactly. If either time is a float, both are compared as doubles.
  __device__ bool is_in_time(i64 time) const {
    const Rule& rule = hop.rule;
    if (!hop.edges.real_times && !real_limit) {
      const bool is_before = rule.strict ? time < limit : time <= limit;
      return is_before && u64(limit) - u64(time) <= rule.whole_window;
    }
    const double edge_time = hop.edges.real_times ? __longlong_as_double(time) : double(time);
    const double seed_time = real_limit ? __longlong_as_double(limit) : double(limit);
    const bool is_before = rule.strict ? edge_time < seed_time : edge_time <= seed_time;
    // With no window, an infinite seed time gives a NaN, and no edge is too old.
    const bool is_too_old = edge_time < seed_time - rule.real_window;
    return is_before && !is_too_old;
  }
};
