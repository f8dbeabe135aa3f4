// Finds a target's excluded links, by binary search in the table that exclusion.py makes.
#pragma once
#include "structs.cuh"

// Returns the index of the first of `count` rising values that is at least `value`, or else `count`.
__device__ __forceinline__ i64 lower_bound(const i64* values, i64 count, i64 value) {
  i64 low = 0, high = count;
  while (low < high) {
    const i64 middle = (low + high) / 2;
    if (values[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

// The sources, in rising order, whose edges into one target may not be drawn.
struct ExcludedSources {
  const i64* sources;
  i64 count;

  __device__ bool has(i64 source) const {
    const i64 position = lower_bound(sources, count, source);
    return position < count && sources[position] == source;
  }
};

__device__ __forceinline__ ExcludedSources excluded_sources(const Hop& hop, i64 i) {
  if (!hop.excluded) return {};
  const LinkTable table = *hop.excluded;
  const i64 key = hop.targets.link_keys ? hop.targets.link_keys[i] : hop.targets.ids[i];
  const i64 first = lower_bound(table.keys, table.size, key);
  const i64 stop = lower_bound(table.keys, table.size, key + 1);
  return {.sources = table.keys + table.size + first, .count = stop - first};
}
