// Makes a view of each byte array in a page, for the three encodings that store them one by one.
#pragma once
#include "integers.cuh"

// In PLAIN each array follows its length, so finding them is serial. Each thread therefore guesses
// where the first array of its own slice begins, and walks on from there. One thread then joins the
// slices, and walks again any whose guess was wrong.
struct PlainArrays {
  static constexpr u32 NOWHERE = ~0u;
  const u8* data;
  u32 nbytes;

  // Returns where the array after the one at `at` begins.
  __device__ u32 next(u32 at) const {
    if (at > nbytes || nbytes - at < 4) return NOWHERE;
    const u32 length = load_u32(data + at);
    return length <= nbytes - at - 4 ? at + 4 + length : NOWHERE;
  }

  // Looks for what seems the length of a text: two bytes, two zeros, no third zero, and more like it.
  __device__ u32 guess(u32 start, u32 end) const {
    constexpr u32 MAX_SEARCH = 1024;
    for (u32 at = start; at < min(end, start + MAX_SEARCH) && at + 4 < nbytes; at++) {
      if (data[at + 3] || data[at + 2] || !data[at + 4]) continue;
      u32 later = at;
      for (int hop = 0; hop < 3 && later != nbytes; hop++) later = next(later);
      if (later != NOWHERE) return at;
    }
    return NOWHERE;
  }

  // Calls `use(view)` for the arrays that begin from `at` to `end`, and returns where the next begins.
  template <typename Use>
  __device__ u32 walk(u32 at, u32 end, Use use) const {
    while (at < end) {
      const u32 following = next(at);
      if (following != NOWHERE) use(View{.start = at + 4, .length = following - at - 4});
      at = following;
    }
    return at;
  }
};

struct PlainSlice { u32 entry, exit, count, first_index; };

__device__ __forceinline__ bool view_plain(const u8* data, u32 nbytes, u32 count, View* views) {
  __shared__ PlainSlice slices[THREADS];
  __shared__ u32 found;
  const PlainArrays arrays{.data = data, .nbytes = nbytes};
  const u32 slice_bytes = max((nbytes + THREADS - 1) / THREADS, 256u);
  const u32 slice_count = (nbytes + slice_bytes - 1) / slice_bytes;
  auto end_of = [&](u32 slice) { return min((slice + 1) * slice_bytes, nbytes); };
  auto count_from = [&](u32 slice, u32 entry) {
    u32 arrays_in_slice = 0;
    const u32 exit = arrays.walk(entry, end_of(slice), [&](View) { arrays_in_slice++; });
    slices[slice] = {.entry = entry, .exit = exit, .count = arrays_in_slice};
  };
  const u32 own = threadIdx.x;
  if (own < slice_count) count_from(own, own ? arrays.guess(own * slice_bytes, end_of(own)) : 0);
  __syncthreads();

  if (own == 0) {
    u32 at = 0, index = 0;
    for (u32 slice = 0; slice < slice_count; slice++) {
      if (slices[slice].entry != at) count_from(slice, at);
      slices[slice].first_index = index;
      index += slices[slice].count;
      at = slices[slice].exit;
    }
    found = index;
  }
  __syncthreads();

  if (own < slice_count) {
    u32 index = slices[own].first_index;
    arrays.walk(slices[own].entry, end_of(own), [&](View view) {
      if (index < count) views[index++] = view;
    });
  }
  return found >= count;
}

// Gives views whose lengths are known their starts, end to end from `first`. Returns where they end.
// With `add_starts`, each start held a further part of the length.
__device__ __forceinline__ i64 lay_end_to_end(View* views, u32 count, i64 first, bool add_starts) {
  __syncthreads();
  for (u32 base = 0; base < count; base += THREADS) {
    const u32 index = base + threadIdx.x;
    const u32 length = index >= count ? 0 : views[index].length + (add_starts ? views[index].start : 0);
    const BlockSums sums = block_sums(length);
    if (index < count) views[index] = {.start = u32(first + sums.before), .length = length};
    first += sums.total;
  }
  __syncthreads();
  return first;
}

// DELTA_LENGTH_BYTE_ARRAY has all the lengths, and then all the bytes.
__device__ __forceinline__ bool view_delta_lengths(const u8* data, i64 nbytes, u32 count, View* views) {
  const i64 first = for_each_delta(data, nbytes, count, [&](u32 index, i64 length) { views[index].length = length; });
  return first >= 0 && lay_end_to_end(views, count, first, false) <= nbytes;
}

struct SharedPrefixes { i64 suffix_offset, expanded_bytes; };  // The offset is -1 for a malformed page.

// DELTA_BYTE_ARRAY has how much each array shares with the one before, the lengths of the suffixes,
// and the suffixes. This puts the two lengths in each view's start and length.
__device__ __forceinline__ SharedPrefixes measure_shared_prefixes(const u8* data, i64 nbytes, u32 count, View* views) {
  i64 offset = 0;
#pragma unroll 1
  for (int field = 0; field < 2; field++) {
    const i64 stream_bytes = for_each_delta(data + offset, nbytes - offset, count, [&](u32 index, i64 length) {
      (field ? views[index].length : views[index].start) = length;
    });
    if (stream_bytes < 0) return {.suffix_offset = -1};
    offset += stream_bytes;
  }
  i64 prefix_bytes = 0, suffix_bytes = 0;
  bool is_sound = true;
  for (u32 index = threadIdx.x; index < count; index += THREADS) {
    const i64 previous_length = index ? i64(views[index - 1].start) + views[index - 1].length : 0;
    is_sound &= views[index].start <= previous_length;
    prefix_bytes += views[index].start;
    suffix_bytes += views[index].length;
  }
  prefix_bytes = block_sums(prefix_bytes).total;
  suffix_bytes = block_sums(suffix_bytes).total;
  if (!__syncthreads_and(is_sound) || suffix_bytes > nbytes - offset) return {.suffix_offset = -1};
  return {.suffix_offset = offset, .expanded_bytes = prefix_bytes + suffix_bytes};
}

// Writes those arrays out in full, and makes true views of them. A thread takes the same bytes of
// every array, so it copies only what it wrote itself.
__device__ __forceinline__ void expand_shared_prefixes(const u8* suffixes, u32 count, View* views, u8* target) {
  const u8* previous = target;
  u8 first_byte = 0;  // This thread's first byte of the previous array, which most often is its only one.
  for (u32 index = 0; index < count; index++) {
    const u32 prefix = views[index].start, length = prefix + views[index].length;
    if (threadIdx.x < length) {
      if (threadIdx.x >= prefix) first_byte = suffixes[threadIdx.x - prefix];
      target[threadIdx.x] = first_byte;
    }
    for (u32 at = threadIdx.x + THREADS; at < length; at += THREADS)
      target[at] = at < prefix ? previous[at] : suffixes[at - prefix];
    previous = target;
    target += length;
    suffixes += length - prefix;
  }
  lay_end_to_end(views, count, 0, true);
}
