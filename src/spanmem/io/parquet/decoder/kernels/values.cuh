// Decodes a page's stored values, and converts each into its slot.
#pragma once
#include "byte_arrays.cuh"

__device__ __forceinline__ u64 swap_bytes(u64 word) {
  return u64(__byte_perm(word, 0, 0x0123)) << 32 | __byte_perm(word >> 32, 0, 0x0123);
}

// Returns word `word`, counted from the least significant, of a big-endian number of any length but 0.
__device__ __forceinline__ i64 big_endian_word(const u8* bytes, u32 length, u32 word) {
  if (8 * word >= length) return i64((signed char)bytes[0]) >> 63;
  const u32 end = length - 8 * word, count = min(end, 8u);
  return i64(swap_bytes(load_bits(bytes + end - count, 0, 8 * count))) >> 64 - 8 * count;
}

// Puts one thread's values of a page into their slots.
struct SlotWriter {
  const Page& page;
  const Leaf& leaf;
  i64 text_bytes = 0;
  Fault fault = NO_FAULT;

  // Returns a stored value's slot, or -1 if its row is not kept.
  __device__ i64 slot_of(u32 index) const {
    return page.slot_numbers ? page.slot_numbers[index] : page.first_slot + index;
  }

  __device__ void store(i64 slot, i64 number) {
    if (leaf.decimal_limit && (number >= leaf.decimal_limit || number <= -leaf.decimal_limit)) fault = WIDE_DECIMAL;
    store_number(leaf.values, leaf.width, slot, number);
  }

  __device__ void put_number(u32 index, i64 number) {
    const i64 slot = slot_of(index);
    if (slot >= 0) store(slot, number);
  }

  // Puts item `item` of some values that lie at `base`: by their views, or else at equal distances.
  __device__ void put_stored(u32 index, const u8* base, const View* views, u32 item) {
    const i64 slot = slot_of(index);
    if (slot < 0) return;
    const u32 size = leaf.value_bytes;
    const View view = views ? views[item] : View{.start = item * size, .length = size};
    const u8* bytes = base + view.start;
    if (leaf.value_bytes && view.length != leaf.value_bytes) {
      fault = BAD_VALUES;
    } else if (leaf.conversion == LITTLE_ENDIAN_NUMBER) {
      store(slot, sign_extended(load_bits(bytes, 0, 8 * view.length), view.length));
    } else if (leaf.conversion == TEXT) {
      leaf.text_sources[slot] = bytes;
      leaf.offsets[slot + 1] = view.length;
      text_bytes += view.length;
    } else if (leaf.conversion == BIG_ENDIAN_NUMBER) {
      put_decimal(slot, bytes, view.length);
    } else if (leaf.conversion == JULIAN_TIME) {
      put_julian_time(slot, bytes);
    } else {
      for (u32 i = 0; i < view.length; i++) leaf.values[slot * view.length + i] = bytes[i];
    }
  }

  __device__ void put_decimal(i64 slot, const u8* bytes, u32 length) {
    if (!length) {
      fault = BAD_VALUES;
      return;
    }
    // What does not fit the slot may only repeat the sign.
    const u8 sign = length > leaf.width ? (signed char)bytes[length - leaf.width] >> 7 : 0;
    for (u32 i = 0; i + leaf.width < length; i++)
      if (bytes[i] != sign) fault = WIDE_DECIMAL;
    if (leaf.width <= 8) return store(slot, big_endian_word(bytes, length, 0));
    for (u32 word = 0; word < leaf.width / 8; word++)
      ((i64*)(leaf.values + slot * leaf.width))[word] = big_endian_word(bytes, length, word);
  }

  // An INT96 has the nanoseconds of a day, and that day's Julian number.
  __device__ void put_julian_time(i64 slot, const u8* bytes) {
    constexpr u64 EPOCH_DAY = 2440588, DAY_NANOSECONDS = 86400000000000;
    const u64 unit = leaf.nanoseconds_per_unit, days = load_u32(bytes + 8) - EPOCH_DAY;
    ((u64*)leaf.values)[slot] = days * (DAY_NANOSECONDS / unit) + load_bits(bytes, 0, 64) / unit;
  }
};

// Checks that a page has room for its values, and makes the views of those that are byte arrays.
__device__ __forceinline__ bool measure_values(Page& page, const Leaf& leaf) {
  const u32 count = page.present;
  const bool is_checked_later = page.encoding == RLE || page.encoding == DELTA_BINARY_PACKED;
  if (!count || page.traits & HOLDS_CODES || is_checked_later) return true;
  if (page.encoding == DELTA_LENGTH_BYTE_ARRAY)
    return view_delta_lengths(page.data, page.data_bytes, count, page.views);
  if (page.encoding == DELTA_BYTE_ARRAY) {
    const SharedPrefixes found = measure_shared_prefixes(page.data, page.data_bytes, count, page.views);
    if (threadIdx.x == 0 && found.suffix_offset >= 0) {
      page.data += found.suffix_offset;
      page.expanded_bytes = found.expanded_bytes;
    }
    return found.suffix_offset >= 0;
  }
  if (page.encoding == BYTE_STREAM_SPLIT) {
    if (threadIdx.x == 0) page.expanded_bytes = page.data_bytes;
    return count * leaf.value_bytes == page.data_bytes;
  }
  if (leaf.physical_type == BYTE_ARRAY) return view_plain(page.data, page.data_bytes, count, page.views);
  return (leaf.physical_type == BOOLEAN ? (count + 7) / 8 : count * leaf.value_bytes) <= page.data_bytes;
}

// BYTE_STREAM_SPLIT has the first bytes of all values, then the second, and so on.
__device__ __forceinline__ void join_byte_streams(const u8* streams, u32 count, u32 value_bytes, u8* target) {
#pragma unroll 4
  for (u32 at = threadIdx.x; at < count * value_bytes; at += THREADS)
    target[at] = streams[at % value_bytes * count + at / value_bytes];
  __syncthreads();
}

// Decodes the values of a page that `measure_values` has passed. Returns false if they are malformed.
__device__ __forceinline__ bool write_values(const Page& page, const Leaf& leaf, SlotWriter& writer) {
  const u32 count = page.present;
  if (page.traits & HOLDS_CODES) {
    if (page.data_bytes < 1 || page.data[0] > 32) return false;
    const Page& dictionary = *page.first_of_chunk;
    const u32 entry_count = dictionary.kind == DICTIONARY_PAGE ? dictionary.values : 0;
    const u8* entries = dictionary.data;
    const View* views = dictionary.views;
    return for_each_hybrid(page.data + 1, page.data_bytes - 1, page.data[0], count, [&](u32 index, u32 code) {
      if (code < entry_count) writer.put_stored(index, entries, views, code);
      else writer.fault = BAD_CODE;
    });
  }
  if (page.encoding == RLE) {  // Booleans, after the length of their runs.
    if (page.data_bytes < 4 || load_u32(page.data) > page.data_bytes - 4) return false;
    return for_each_hybrid(page.data + 4, load_u32(page.data), 1, count,
                           [&](u32 index, u32 flag) { writer.put_number(index, flag); });
  }
  if (page.encoding == DELTA_BINARY_PACKED) {
    return 0 <= for_each_delta(page.data, page.data_bytes, count, [&](u32 index, i64 number) {
      writer.put_number(index, sign_extended(number, leaf.value_bytes));
    });
  }

  const bool is_expanded = page.encoding == DELTA_BYTE_ARRAY || page.encoding == BYTE_STREAM_SPLIT;
  if (page.encoding == DELTA_BYTE_ARRAY) expand_shared_prefixes(page.data, count, page.views, page.expanded);
  if (page.encoding == BYTE_STREAM_SPLIT) join_byte_streams(page.data, count, leaf.value_bytes, page.expanded);
  for (u32 index = threadIdx.x; index < count; index += THREADS) {
    if (leaf.physical_type == BOOLEAN) writer.put_number(index, page.data[index / 8] >> index % 8 & 1);
    else writer.put_stored(index, is_expanded ? page.expanded : page.data, page.views, index);
  }
  return true;
}

// Turns the lengths of a page's texts into offsets, and copies the texts there.
__device__ __forceinline__ void write_text(const Page& page, const Leaf& leaf) {
  __shared__ const u8* sources[THREADS];
  __shared__ u8* targets[THREADS];
  __shared__ u32 lengths[THREADS];
  i64 offset = page.first_text_byte;
  for (i64 base = 0; base < page.kept_slots; base += THREADS) {
    const i64 slot = page.first_slot + base + threadIdx.x;
    const u32 count = min(page.kept_slots - base, i64(THREADS));
    const u32 length = threadIdx.x < count ? leaf.offsets[slot + 1] : 0;
    const u8* source = length ? leaf.text_sources[slot] : nullptr;
    const BlockSums sums = block_sums(length);
    if (threadIdx.x < count) leaf.offsets[slot + 1] = offset + sums.before + length;
    sources[threadIdx.x] = source;
    targets[threadIdx.x] = leaf.values + offset + sums.before;
    lengths[threadIdx.x] = length;
    offset += sums.total;
    __syncthreads();

    // A text gets enough threads for about eight bytes each.
    const int lane_bits = min(32 - __clz(u32(sums.total / (8 * count))), 8);
    for (u32 text = threadIdx.x >> lane_bits; text < count; text += THREADS >> lane_bits) {
      const u8* __restrict__ from = sources[text];
      u8* __restrict__ to = targets[text];
      const u32 nbytes = lengths[text], lanes = 1 << lane_bits;
#pragma unroll 4
      for (u32 at = threadIdx.x % lanes; at < nbytes; at += lanes) to[at] = from[at];
    }
  }
}
