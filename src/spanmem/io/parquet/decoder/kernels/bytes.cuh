// Reads numbers from any address, and sums over a block.
#pragma once
#include "structs.cuh"

// Loads up to 64 bits that begin `bit` bits after `base`. It reads whole aligned words, for which
// every page is followed by slack.
__device__ __forceinline__ u64 load_bits(const u8* base, u64 bit, int count) {
  bit += u64(base) % 8 * 8;
  const u64* words = (const u64*)(base - u64(base) % 8) + bit / 64;
  const int shift = bit % 64;
  u64 value = words[0] >> shift;
  if (shift + count > 64) value |= words[1] << 64 - shift;
  return count == 64 ? value : value & (1ull << count) - 1;
}

__device__ __forceinline__ u32 load_u32(const u8* at) { return load_bits(at, 0, 32); }

__device__ __forceinline__ i64 sign_extended(u64 word, int nbytes) {
  return i64(word << 64 - 8 * nbytes) >> 64 - 8 * nbytes;
}

// Stores a signed number in an array whose items have 1, 2, 4, 8, 16 or 32 bytes.
__device__ __forceinline__ void store_number(u8* array, int width, i64 index, i64 number) {
  if (width == 8) ((i64*)array)[index] = number;
  else if (width == 4) ((u32*)array)[index] = number;
  else if (width == 1) array[index] = number;
  else if (width == 2) ((u16*)array)[index] = number;
  else
    for (int word = 0; word < width / 8; word++) ((i64*)(array + index * width))[word] = word ? number >> 63 : number;
}

// Reads bytes in order. Once something is cut off or malformed, `is_sound` stays false.
struct ByteReader {
  const u8* at;
  const u8* end;
  bool is_sound = true;

  __device__ u32 byte() {
    is_sound &= at < end;
    return is_sound ? *at++ : 0;
  }

  __device__ void skip(u64 nbytes) {
    is_sound &= nbytes <= u64(end - at);
    if (is_sound) at += nbytes;
  }

  __device__ u64 varint() {
    u64 value = 0;
#pragma unroll 1
    for (int shift = 0; shift < 70; shift += 7) {
      const u64 digit = byte();
      value |= (digit & 127) << shift;
      if (digit < 128) return value;
    }
    is_sound = false;
    return 0;
  }

  __device__ i64 zigzag() {
    const u64 value = varint();
    return value >> 1 ^ -(value & 1);
  }
};
