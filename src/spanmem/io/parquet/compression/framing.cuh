// Checks what can be known of a ZSTD frame or a gzip member without decompressing it.
// The formats are those of RFC 8878 and RFC 1952.
#pragma once
#include "../../../device/kernels/words.cuh"

__device__ __forceinline__ u64 framing_number(const u8* bytes, int count) {
  u64 value = 0;
  for (int i = 0; i < count; i++) value |= u64(bytes[i]) << 8 * i;
  return value;
}

// Says whether a compressed block begins with a literals section that fits in it, and in a block's output.
__device__ bool has_sound_literals(const u8* block, i64 nbytes, i64 max_output_bytes) {
  if (nbytes < 2) return false;
  const u64 header = framing_number(block, min(nbytes, i64(5)));
  const int kind = header & 3, size_format = header >> 2 & 3;
  i64 header_bytes, regenerated_bytes, stored_bytes;
  if (kind < 2) {  // raw literals, or one repeated
    header_bytes = size_format == 1 ? 2 : size_format == 3 ? 3 : 1;
    regenerated_bytes = (header & (1ull << 8 * header_bytes) - 1) >> (header_bytes == 1 ? 3 : 4);
    stored_bytes = kind == 0 ? regenerated_bytes : 1;
  } else {
    const int bits = size_format < 2 ? 10 : size_format == 2 ? 14 : 18;
    header_bytes = (4 + 2 * bits) / 8;
    regenerated_bytes = header >> 4 & (1 << bits) - 1;
    stored_bytes = header >> 4 + bits & (1 << bits) - 1;
  }
  return regenerated_bytes <= max_output_bytes && header_bytes + stored_bytes < nbytes;
}

// Says whether the bytes are one frame with no dictionary, whose blocks fill it and can give `plain_bytes`.
__device__ bool is_one_zstd_frame(const u8* data, i64 nbytes, i64 plain_bytes) {
  constexpr i64 MAX_BLOCK_BYTES = 128 << 10;
  enum BlockKind { RAW, REPEATED, COMPRESSED, RESERVED };
  if (nbytes < 9 || framing_number(data, 4) != 0xFD2FB528) return false;
  const int descriptor = data[4], size_flag = descriptor >> 6;
  const bool is_one_segment = descriptor & 32, has_checksum = descriptor & 4;
  if (descriptor & 0b1011) return false;  // the reserved bit, or a dictionary
  i64 at = is_one_segment ? 5 : 6;
  const int size_bytes = size_flag ? 1 << size_flag : is_one_segment;
  if (at + size_bytes > nbytes) return false;
  const u64 stated_bytes = framing_number(data + at, size_bytes) + (size_bytes == 2 ? 256 : 0);
  if (size_bytes && stated_bytes != plain_bytes) return false;
  at += size_bytes;

  i64 least_output = 0, most_output = 0;
  for (bool is_last = false; !is_last;) {
    if (at + 3 > nbytes) return false;
    const i64 header = framing_number(data + at, 3), kind = header >> 1 & 3, size = header >> 3;
    const i64 stored_bytes = kind == REPEATED ? 1 : size;
    is_last = header & 1;
    at += 3;
    if (kind == RESERVED || size > MAX_BLOCK_BYTES || at + stored_bytes > nbytes) return false;
    if (kind == COMPRESSED && !has_sound_literals(data + at, size, min(plain_bytes, MAX_BLOCK_BYTES))) return false;
    least_output += kind == COMPRESSED ? 0 : size;
    most_output += kind == COMPRESSED ? MAX_BLOCK_BYTES : size;
    at += stored_bytes;
  }
  return at + (has_checksum ? 4 : 0) == nbytes && least_output <= plain_bytes && plain_bytes <= most_output;
}

// Says whether the bytes have a gzip header with no optional field, and a trailer that states `plain_bytes`.
__device__ bool is_one_gzip_member(const u8* data, i64 nbytes, i64 plain_bytes) {
  constexpr int HEADER_BYTES = 10, TRAILER_BYTES = 8, RESERVED_BLOCK = 3;
  if (nbytes <= HEADER_BYTES + TRAILER_BYTES || framing_number(data, 4) != 0x00088B1F) return false;
  return (data[HEADER_BYTES] >> 1 & 3) != RESERVED_BLOCK && framing_number(data + nbytes - 4, 4) == plain_bytes;
}
