// The hash of keys, version 1, as docs/formats.md defines it.
#pragma once
#include "../../../device/kernels/words.cuh"

enum ValueKind : i64 { NULL_KEY, SIGNED, UNSIGNED, FLOAT, WIDE, BYTES, CODES };

// A column as kernels read it.
struct ColumnDescriptor {
  ValueKind kind;
  i64 width;
  const u8* data;   // values, codes or offsets
  const u8* mask;   // null if nothing is null
  const u8* extra;  // the text, or the digests of a dictionary's values
};

constexpr u64 NULL_DIGEST = 0x6E756C6C6E756C6Cull;

// Mixes a word into a hash.
__device__ __forceinline__ u64 fold(u64 state, u64 word) {
  u64 x = (state + 0x9E3779B97F4A7C15ull) ^ word;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull;
  x = (x ^ x >> 27) * 0x94D049BB133111EBull;
  return x ^ x >> 31;
}

__device__ __forceinline__ u64 unsigned_at(const ColumnDescriptor& key, i64 row) {
  if (key.width == 8) return ((const u64*)key.data)[row];
  if (key.width == 4) return ((const u32*)key.data)[row];
  return key.width == 2 ? ((const u16*)key.data)[row] : key.data[row];
}

// Gives the bits of a float as a double's, with one pattern for all NaNs and for both zeros.
__device__ __forceinline__ u64 float_digest(u64 bits, i64 width) {
  double value = __longlong_as_double(bits);
  if (width == 4) value = __uint_as_float(u32(bits));
  if (width == 2) asm("cvt.f64.f16 %0, %1;" : "=d"(value) : "h"(u16(bits)));
  if (value != value) return 0x7FF8000000000000ull;
  return value == 0 ? 0 : __double_as_longlong(value);
}

__device__ __forceinline__ u64 wide_digest(const i64* words, int count) {
  while (count > 1 && words[count - 1] == words[count - 2] >> 63) count--;
  u64 digest = words[0];
#pragma unroll 1
  for (int i = 1; i < count; i++) digest = fold(digest, words[i]);
  return digest;
}

__device__ __forceinline__ u64 bytes_digest(const u8* text, i64 length) {
  u64 digest = fold(0, length);
#pragma unroll 1
  for (i64 done = 0; done < length; done += 8) {
    u64 word = 0;
#pragma unroll
    for (int i = 0; i < 8; i++)
      if (done + i < length) word |= u64(text[done + i]) << 8 * i;
    digest = fold(digest, word);
  }
  return digest;
}

__device__ __forceinline__ u64 digest_at(const ColumnDescriptor& key, i64 row) {
  if (key.kind == NULL_KEY || (key.mask && !key.mask[row])) return NULL_DIGEST;
  if (key.kind == WIDE) return wide_digest((const i64*)(key.data + row * key.width), key.width / 8);
  const u64 bits = unsigned_at(key, row);
  const int spare = 64 - 8 * key.width;
  switch (key.kind) {
    case SIGNED: return i64(bits << spare) >> spare;
    case FLOAT: return float_digest(bits, key.width);
    case BYTES: return bytes_digest(key.extra + bits, unsigned_at(key, row + 1) - bits);
    case CODES: return ((const u64*)key.extra)[bits];
    default: return bits;
  }
}

// Calls `use(row, hash)` for the rows first, first + stride, ... that are below end.
template <int ITEMS, typename Use>
__device__ __forceinline__ void hash_rows(const ColumnDescriptor* keys, int key_count, u64 seed, i64 first,
                                          int stride, i64 end, Use use) {
  // One integer key gets a loop of its own, with all of a thread's loads in flight at once.
  auto integers = [&](auto* values) {
    i64 found[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; i++) found[i] = __ldg(values + min(first + i * stride, end - 1));
#pragma unroll
    for (int i = 0; i < ITEMS; i++)
      if (first + i * stride < end) use(first + i * stride, fold(seed, found[i]));
  };
  const bool plain = key_count == 1 && keys->kind == SIGNED && !keys->mask;
  if (plain && keys->width == 8) return integers((const i64*)keys->data);
  if (plain && keys->width == 4) return integers((const int*)keys->data);
  for (i64 row = first; row < min(end, first + ITEMS * stride); row += stride) {
    u64 hash = seed;
    for (int k = 0; k < key_count; k++) hash = fold(hash, digest_at(keys[k], row));
    use(row, hash);
  }
}
