// A target's edges, as draws by weight or time, or around excluded links, see them.
#pragma once
#include "exclusion.cuh"

constexpr i64 I64_MAX = 0x7FFFFFFFFFFFFFFFll, I64_MIN = -I64_MAX - 1;

struct TargetEdges {
  const Hop& hop;
  const i64* node;
  i64 start, degree, seed_time;
  u64 rng_key;
  bool has_times, float_seed_time;
  ExcludedSources excluded;

  // An edge's values, as they are stored. Nothing waits for a load until it is used, so several can be in flight.
  struct Edge { i64 time; u64 weight; i64 source; };

  __device__ Edge edge(i64 j) const {
    const CsrEdges& edges = hop.edges;
    return {.time = has_times ? i64(edges.times.word(start + j)) : 0,
            .weight = edges.weights ? edges.weights.word(start + j) : 0,
            .source = excluded.count ? edges.neighbours.integer(start + j) : 0};
  }

  // Returns 0 for an edge that may not be drawn.
  __device__ double weight(const Edge& edge) const {
    const CsrEdges& edges = hop.edges;
    if (has_times && !is_in_time(edge.time)) return 0;
    if (excluded.count && excluded.has(edge.source)) return 0;
    if (!edges.weights) return 1;
    const double weight =
        edges.weights.rows.stride == 8 ? __longlong_as_double(edge.weight) : __uint_as_float(edge.weight);
    if (weight >= 0 && !isinf(weight)) return weight;
    hop.scratch.faults[BAD_WEIGHT] = *node;
    return 0;
  }
  __device__ double weight(i64 j) const { return j < degree ? weight(edge(j)) : 0; }

  // The edges with the smallest keys are drawn. With weights, a key is exponentially distributed at that rate.
  __device__ i64 key(i64 j, const Edge& edge, double weight) const {
    if (hop.rule.last || !hop.edges.weights) return unweighted_key(j, edge);
    return __double_as_longlong(-log(chance(j)) / weight);
  }

  // Returns false only if the edge's key is above `bound`. It needs no logarithm, since -log(u) > 1 - u.
  __device__ bool may_reach(i64 j, const Edge& edge, double weight, i64 bound) const {
    if (hop.rule.last || !hop.edges.weights) return unweighted_key(j, edge) <= bound;
    return bound == I64_MAX || 1 - chance(j) <= __longlong_as_double(bound) * weight;
  }

 private:
  __device__ double chance(i64 j) const { return ((fold(rng_key, j) >> 12) + 0.5) * 0x1p-52; }

  __device__ i64 unweighted_key(i64 j, const Edge& edge) const {
    if (!hop.rule.last) return fold(rng_key, j) >> 1;
    return ~(hop.edges.float_times && edge.time < 0 ? I64_MIN - edge.time : edge.time);
  }

  // Integers are compared exactly. If either time is a float, both are compared as doubles.
  __device__ bool is_in_time(i64 time) const {
    const DrawRule& rule = hop.rule;
    if (!hop.edges.float_times && !float_seed_time) {
      const bool is_before = rule.strict ? time < seed_time : time <= seed_time;
      return is_before && u64(seed_time) - u64(time) <= rule.int_window;
    }
    const double of_edge = hop.edges.float_times ? __longlong_as_double(time) : double(time);
    const double of_seed = float_seed_time ? __longlong_as_double(seed_time) : double(seed_time);
    const bool is_before = rule.strict ? of_edge < of_seed : of_edge <= of_seed;
    // With no window, an infinite seed time gives a NaN, and no edge is too old.
    const bool is_too_old = of_edge < of_seed - rule.float_window;
    return is_before && !is_too_old;
  }
};
