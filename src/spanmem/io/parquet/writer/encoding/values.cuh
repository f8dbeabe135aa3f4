// Reads, hashes and compares the values of a leaf column, and writes them in the plain encoding.
#pragma once
#include "structs.cuh"

struct ValueBytes {
  const u8* data;
  i64 length;
};

__device__ __forceinline__ i64 item_of(const OutputPage& page, int value) {
  return page.selection ? page.selection[value] : page.first_item + value;
}

// Of an integer that is wider than a word, this gives the lowest word.
__device__ __forceinline__ i64 load_integer(const u8* array, int width, i64 index, bool is_signed) {
  const u8* at = array + index * width;
  if (width >= 8) return *(const i64*)at;
  const u32 bits = width == 4 ? *(const u32*)at : width == 2 ? *(const u16*)at : *at;
  const int spare = 32 - 8 * width;
  return is_signed ? i64(int(bits << spare) >> spare) : i64(bits);
}

__device__ __forceinline__ i64 load_offset(const u8* offsets, int width, i64 index) {
  return width == 4 ? ((const int*)offsets)[index] : ((const i64*)offsets)[index];
}

__device__ __forceinline__ i64 word_of(const OutputChunk& chunk, i64 item) {
  return load_integer(chunk.values, chunk.width, item, chunk.kind != UNSIGNED);
}

__device__ __forceinline__ i64 input_code_of(const OutputChunk& chunk, i64 item) {
  return load_integer(chunk.input_codes, chunk.input_code_width, item, false);
}

__device__ __forceinline__ ValueBytes bytes_of(const OutputChunk& chunk, i64 item) {
  if (chunk.kind == WIDE_DECIMAL) return {.data = chunk.values + item * chunk.width, .length = chunk.width};
  if (chunk.input_codes) item = input_code_of(chunk, item);
  const i64 start = load_offset(chunk.values, chunk.width, item);
  return {.data = chunk.text + start, .length = load_offset(chunk.values, chunk.width, item + 1) - start};
}

__device__ __forceinline__ i64 plain_bytes_of(const OutputChunk& chunk, i64 item) {
  return chunk.kind == TEXT ? 4 + bytes_of(chunk, item).length : chunk.size;
}

// Numbers and coded text are told apart by a word, their key. Other values have only a digest.
__device__ __forceinline__ bool has_exact_key(const OutputChunk& chunk) {
  return chunk.kind <= FLOATING || chunk.input_codes;
}

__device__ __noinline__ u64 key_of(const OutputChunk& chunk, i64 item) {
  if (chunk.input_codes) return input_code_of(chunk, item);
  if (chunk.kind <= FLOATING) return word_of(chunk, item);
  const ValueBytes value = bytes_of(chunk, item);
  u64 digest = value.length;
  for (i64 i = 0; i < min(value.length, MAX_DICTIONARY_BYTES); i++) digest = (digest ^ value.data[i]) * 0x100000001B3;
  return digest;
}

__device__ __forceinline__ bool is_nan(const OutputChunk& chunk, i64 item) {
  if (chunk.kind != FLOATING) return false;
  const i64 infinity = chunk.size == 2 ? 0x7C00 : chunk.size == 4 ? 0x7F800000 : 0x7FFll << 52;
  return (word_of(chunk, item) & ~0ull >> 65 - 8 * chunk.size) > infinity;
}

// Returns an integer that orders numbers as Parquet's statistics do.
__device__ __forceinline__ i64 sort_key(const OutputChunk& chunk, i64 item) {
  const i64 word = word_of(chunk, item);
  if (chunk.kind == UNSIGNED) return word ^ 1ull << 63;
  return chunk.kind == FLOATING && word < 0 ? word ^ ~0ull >> 1 : word;
}

// Returns a negative number, zero or a positive one. Texts are compared up to `max_bytes`, and then by length.
__device__ __noinline__ int compare_items(const OutputChunk& chunk, i64 item, i64 other, i64 max_bytes) {
  auto order = [](i64 ours, i64 theirs) { return (ours > theirs) - (ours < theirs); };
  if (chunk.kind <= FLOATING) return order(sort_key(chunk, item), sort_key(chunk, other));
  const ValueBytes ours = bytes_of(chunk, item), theirs = bytes_of(chunk, other);
  if (chunk.kind == WIDE_DECIMAL) {
    for (int i = ours.length - 1; i >= 0; i--) {
      const int sign_bit = i == ours.length - 1 ? 128 : 0;
      if (ours.data[i] != theirs.data[i]) return (ours.data[i] ^ sign_bit) - (theirs.data[i] ^ sign_bit);
    }
    return 0;
  }
  const i64 shared_bytes = min(min(ours.length, theirs.length), max_bytes);
  for (i64 i = 0; i < shared_bytes; i++)
    if (ours.data[i] != theirs.data[i]) return ours.data[i] - theirs.data[i];
  return order(ours.length, theirs.length);
}

__device__ __forceinline__ void put_little_endian(u8* at, u64 word, int nbytes) {
#pragma unroll 1
  for (int i = 0; i < nbytes; i++) at[i] = word >> 8 * i;
}

// Writes one value as the plain encoding has it, but a text without its length.
__device__ __noinline__ void put_value(const OutputChunk& chunk, i64 item, u8* at) {
  if (chunk.kind <= FLOATING) return put_little_endian(at, word_of(chunk, item), chunk.size);
  const ValueBytes value = bytes_of(chunk, item);
  if (chunk.kind == WIDE_DECIMAL) {
    for (int i = 0; i < chunk.size; i++) at[i] = value.data[chunk.size - 1 - i];
  } else {
    for (i64 i = 0; i < value.length; i++) at[i] = value.data[i];
  }
}

__device__ __forceinline__ u8* put_booleans(const OutputChunk& chunk, const OutputPage& page, u8* at) {
  const int count = page.value_count;
  for (int first = 8 * threadIdx.x; first < count; first += 8 * THREADS) {
    u32 bits = 0;
    for (int i = 0; i < min(8, count - first); i++) bits |= (chunk.values[item_of(page, first + i)] != 0) << i;
    at[first / 8] = bits;
  }
  return at + (count + 7) / 8;
}

// A thread copies a short text by itself, and its warp copies a long one together.
__device__ __forceinline__ u8* put_texts(const OutputChunk& chunk, const OutputPage& page, u8* at) {
  constexpr int LONG_TEXT_BYTES = 128;
  const int prefix_bytes = chunk.kind == TEXT ? 4 : 0;
  for (int tile = 0; tile < page.value_count; tile += THREADS) {
    const bool has_value = tile + threadIdx.x < page.value_count;
    const i64 item = has_value ? item_of(page, tile + threadIdx.x) : 0;
    const ValueBytes value = has_value ? bytes_of(chunk, item) : ValueBytes{};
    const BlockSums bytes = block_sums(has_value ? prefix_bytes + value.length : 0);
    u8* target = at + bytes.before + prefix_bytes;
    at += bytes.total;

    const bool is_long = value.length >= LONG_TEXT_BYTES;
    if (has_value) put_little_endian(target - prefix_bytes, value.length, prefix_bytes);
    if (has_value && !is_long) put_value(chunk, item, target);
    for (u32 owners = __ballot_sync(ALL_LANES, is_long); owners; owners &= owners - 1) {
      const int owner = __ffs(owners) - 1;
      const u8* from = (const u8*)__shfl_sync(ALL_LANES, u64(value.data), owner);
      u8* to = (u8*)__shfl_sync(ALL_LANES, u64(target), owner);
      const i64 length = __shfl_sync(ALL_LANES, value.length, owner);
      for (i64 i = threadIdx.x % 32; i < length; i += 32) to[i] = from[i];
    }
  }
  return at;
}

// Writes a page's values in the plain encoding, and returns the address after them. All of the block calls it.
__device__ __forceinline__ u8* put_plain(const OutputChunk& chunk, const OutputPage& page, u8* at) {
  if (chunk.kind == BOOLEAN_VALUE) return put_booleans(chunk, page, at);
  if (chunk.kind >= TEXT) return put_texts(chunk, page, at);
  for (int value = threadIdx.x; value < page.value_count; value += THREADS)
    put_value(chunk, item_of(page, value), at + value * chunk.size);
  return at + page.value_count * chunk.size;
}
