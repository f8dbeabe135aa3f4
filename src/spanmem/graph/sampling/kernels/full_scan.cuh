// Draws that need a full scan, which reads every edge of a target: by weight, by time, or around excluded links.
// A group of threads reads the edges a few times, and keeps none of them.
#pragma once
#include "top_k.cuh"
#include "uniform.cuh"

// Returns how many edges a target gets. It reads ever longer runs, and stops once it has found enough eligible ones.
template <typename G>
__device__ i64 count_drawn(const TargetEdges& target) {
  const DrawRule& rule = target.hop.rule;
  const i64 enough = rule.fanout < 0 ? I64_MAX : rule.replace ? 1 : rule.fanout;
  i64 count = 0;
  for (i64 first = 0, run = G::SIZE; first < target.degree && count < enough; first += run, run *= 4) {
    u32 found = 0;
    for (i64 j = first + G::lane(); j < min(first + run, target.degree); j += G::SIZE) found += target.weight(j) > 0;
    count += G::SIZE == 32 ? __reduce_add_sync(ALL_LANES, found) : G::sum(found);
  }
  return draw_count(rule, count);
}

// Keys below `low` are drawn, and those from there to `high` but for the first `skipped`.
struct KeyThreshold { i64 low, high, skipped; };

// Finds the threshold for the `wanted` smallest keys by radix selection, with a bucket for each thread.
template <typename G>
__device__ KeyThreshold find_threshold(const TargetEdges& target, i64 wanted, u32* buckets) {
  i64 low = I64_MAX, high = I64_MIN, inside = 0;
  for (i64 j = G::lane(); j < target.degree; j += G::SIZE)
    if (const double weight = target.weight(j)) {
      const i64 key = target.key(j, target.edge(j), weight);
      low = min(low, key);
      high = max(high, key);
      inside++;
    }
  low = G::least(low);
  high = G::most(high);
  inside = G::sum(inside);
  while (inside > wanted && low < high) {
    const u64 range = u64(high) - u64(low);
    const int shift = max(64 - __clzll(range) - G::BITS, 0);
    buckets[G::lane()] = 0;
    G::sync();
    for (i64 j = G::lane(); j < target.degree; j += G::SIZE) {
      const double weight = target.weight(j);
      if (weight) {
        const u64 above = u64(target.key(j, target.edge(j), weight)) - u64(low);
        if (above <= range) atomicAdd(buckets + (above >> shift), 1);
      }
    }
    G::sync();
    u32 total;
    const u32 count = buckets[G::lane()], before = G::sum_before(count, total);
    const bool here = before < wanted && wanted <= i64(before) + count;
    const u64 passed = u64(G::most(here ? G::lane() : 0)) << shift;
    wanted -= G::most(here ? before : 0);
    inside = G::most(here ? count : 0);
    low = u64(low) + passed;
    high = u64(low) + min(range - passed, (1ull << shift) - 1);
  }
  return {.low = low, .high = high, .skipped = inside - wanted};
}

// Writes the positions of the `count` edges with the smallest keys, in the order of the edges.
// Of edges with equal keys, the later are drawn.
template <typename G, bool FEW>
__device__ void draw_distinct(const TargetEdges& target, i64 count, i64* positions, u32* buckets) {
  const bool all = count != target.hop.rule.fanout || count == target.degree;
  if (FEW && !all) return draw_top_k<G>(target, count, positions);
  const KeyThreshold threshold = all ? KeyThreshold{.low = I64_MIN, .high = I64_MAX, .skipped = 0}
                                     : find_threshold<G>(target, count, buckets);
  i64 under = 0, inside = -threshold.skipped;
  for (i64 j = G::lane(); j - G::lane() < target.degree; j += G::SIZE) {
    const double weight = target.weight(j);
    const bool eligible = weight > 0;
    const i64 key = eligible && !all ? target.key(j, target.edge(j), weight) : 0;
    const bool is_under = eligible && key < threshold.low, is_inside = eligible && !is_under && key <= threshold.high;
    u32 total;
    const u32 before = G::sum_before(u32(is_under) << 16 | is_inside, total);
    const i64 rank = inside + (before & 0xFFFF), slot = under + (before >> 16) + max(rank, 0ll);
    if ((is_under || (is_inside && rank >= 0)) && slot < count) positions[slot] = target.start + j;
    under += total >> 16;
    inside += total & 0xFFFF;
  }
}

// Writes the positions of `count` independent draws by weight.
// Weights are scaled to integer shares, whose sums are exact in any order.
template <typename G>
__device__ void draw_with_replacement(const TargetEdges& target, i64 count, i64* positions, i64* starts) {
  i64 largest = 0, whole = 0;
  for (i64 j = G::lane(); j < target.degree; j += G::SIZE)
    if (const double weight = target.weight(j))
      largest = max(largest, __double_as_longlong(weight));
  const double heaviest = __longlong_as_double(G::most(largest)), unit = 1ll << __clzll(target.degree) - 2;
  const auto share = [&](i64 j) {
    const double weight = target.weight(j);
    return weight ? i64(ceil(weight / heaviest * unit)) : 0;
  };
  for (i64 j = G::lane(); j < target.degree; j += G::SIZE) whole += share(j);
  whole = G::sum(whole);
  for (i64 first = 0, passed = 0, total; first < target.degree; first += G::SIZE, passed += total) {
    starts[G::lane()] = G::sum_before(share(first + G::lane()), total);
    G::sync();
    for (i64 slot = G::lane(); slot < count; slot += G::SIZE) {
      const i64 point = random_below(target.rng_key, slot, whole) - passed;
      if (0 <= point && point < total) positions[slot] = target.start + first + last_up_to(starts, G::SIZE, point);
    }
    G::sync();
  }
}
