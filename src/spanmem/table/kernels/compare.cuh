// Reads and orders values and rows. -0.0 equals 0.0, and all NaNs are equal and above all numbers.
#pragma once
#include "hash/keys.cuh"

constexpr u64 SIGN_BIT = 1ull << 63;

__device__ __forceinline__ bool is_null(const ColumnDescriptor& key, i64 row) {
  return key.mask && !key.mask[row];
}

__device__ __forceinline__ i64 signed_at(const ColumnDescriptor& key, i64 row) {
  const int spare = 64 - 8 * key.width;
  return i64(unsigned_at(key, row) << spare) >> spare;
}

// Gives a number of up to 8 bytes as a word that is equal for equal numbers.
__device__ __forceinline__ u64 word_at(const ColumnDescriptor& key, i64 row) {
  if (key.kind == SIGNED) return signed_at(key, row);
  const u64 bits = unsigned_at(key, row);
  return key.kind == FLOAT ? float_digest(bits, key.width) : bits;
}

// Gives such a word that also keeps the numbers' order, as an unsigned integer.
__device__ __forceinline__ u64 ordered_at(const ColumnDescriptor& key, i64 row) {
  const u64 word = word_at(key, row);
  if (key.kind == UNSIGNED) return word;
  return key.kind == FLOAT && word & SIGN_BIT ? ~word : word ^ SIGN_BIT;
}

__device__ __forceinline__ double float_at(const ColumnDescriptor& key, i64 row) {
  const u64 bits = unsigned_at(key, row);
  double value = __longlong_as_double(bits);
  if (key.width == 4) value = __uint_as_float(u32(bits));
  if (key.width == 2) asm("cvt.f64.f16 %0, %1;" : "=d"(value) : "h"(u16(bits)));
  return value;
}

// Reads an integer or a decimal. Of one with 32 bytes, this is the lower half.
__device__ __forceinline__ i128 fixed_point_at(const ColumnDescriptor& key, i64 row) {
  if (key.kind == SIGNED) return signed_at(key, row);
  if (key.kind == UNSIGNED) return unsigned_at(key, row);
  const ulonglong2 words = *(const ulonglong2*)(key.data + row * key.width);
  return i128(u128(words.y) << 64 | words.x);
}

struct Text { const u8* bytes; i64 length; };

__device__ __forceinline__ Text text_at(const ColumnDescriptor& key, i64 row) {
  if (key.width == 4) {
    const int* offsets = (const int*)key.data + row;
    return {.bytes = key.extra + offsets[0], .length = offsets[1] - offsets[0]};
  }
  const i64* offsets = (const i64*)key.data + row;
  return {.bytes = key.extra + offsets[0], .length = offsets[1] - offsets[0]};
}

template <typename T>
__device__ __forceinline__ int three_way(T a, T b) { return (a > b) - (a < b); }

__device__ __forceinline__ int compare_texts(Text a, Text b) {
#pragma unroll 1
  for (i64 i = 0; i < min(a.length, b.length); i++)
    if (a.bytes[i] != b.bytes[i]) return three_way(a.bytes[i], b.bytes[i]);
  return three_way(a.length, b.length);
}

// Gives -1, 0 or 1, for values of one type that are not null.
__device__ __forceinline__ int compare_values(const ColumnDescriptor& a, i64 i, const ColumnDescriptor& b, i64 j) {
  if (a.kind == BYTES) return compare_texts(text_at(a, i), text_at(b, j));
  if (a.kind != WIDE) return three_way(ordered_at(a, i), ordered_at(b, j));
  const u64 *x = (const u64*)(a.data + i * a.width), *y = (const u64*)(b.data + j * a.width);
  u64 sign = SIGN_BIT;
#pragma unroll 1
  for (int w = a.width / 8 - 1; w >= 0; w--, sign = 0)
    if (x[w] != y[w]) return three_way(x[w] ^ sign, y[w] ^ sign);
  return 0;
}

// Orders two rows by their keys. Nulls are equal, and last. `signs` may be null, or else has a
// negative number for each key that descends, and an even one for each whose nulls come first.
__device__ __forceinline__ int compare_rows(const ColumnDescriptor* a, i64 i, const ColumnDescriptor* b, i64 j,
                                            int key_count, const i64* signs) {
#pragma unroll 1
  for (int k = 0; k < key_count; k++) {
    const ColumnDescriptor x = a[k], y = b[k];
    const bool x_null = is_null(x, i), y_null = is_null(y, j);
    if (x_null != y_null) return signs && signs[k] % 2 == 0 ? y_null - x_null : x_null - y_null;
    const int order = x_null ? 0 : compare_values(x, i, y, j);
    if (order) return signs ? order * int(signs[k]) : order;
  }
  return 0;
}
