// zlib's CRC-32, computed by a whole block.
//
// The checksum is linear. Each thread takes the remainder of its own slice, and multiplies it by x
// to the power of the number of bits that follow the slice. The exclusive or of those is the result.
#pragma once
#include "../../../device/kernels/words.cuh"

// A polynomial has the coefficient of x^0 in its highest bit.
constexpr u32 CRC_POLYNOMIAL = 0xEDB88320u;

__device__ constexpr u32 times_x(u32 polynomial) { return polynomial >> 1 ^ (polynomial & 1) * CRC_POLYNOMIAL; }

__device__ constexpr u32 crc_product(u32 a, u32 b) {
  u32 product = 0;
  for (; a; a <<= 1, b = times_x(b)) product ^= (a >> 31) * b;
  return product;
}

// Entry k is x to the power of the number of bits in 2^k bytes.
struct CrcPowers { u32 of_bytes[32]; };

__device__ constexpr CrcPowers make_crc_powers() {
  CrcPowers powers{};
  powers.of_bytes[0] = 1u << 23;
  for (int k = 1; k < 32; k++) powers.of_bytes[k] = crc_product(powers.of_bytes[k - 1], powers.of_bytes[k - 1]);
  return powers;
}

__constant__ const CrcPowers CRC_POWERS = make_crc_powers();

// Gives every thread the checksum of fewer than 2^32 bytes. All of the block calls it.
// `previous` is the checksum of the bytes that come before these.
__device__ u32 block_crc32(const u8* data, i64 nbytes, u32 previous = 0) {
  __shared__ u32 tables[4][256];  // the remainder of a byte that 0, 1, 2 or 3 bytes of zeros follow
  __shared__ u32 checksum;
  __syncthreads();
  for (int byte = threadIdx.x; byte < 256; byte += blockDim.x) {
    u32 remainder = byte;
    for (int table = 0; table < 4; table++) {
      for (int bit = 0; bit < 8; bit++) remainder = times_x(remainder);
      tables[table][byte] = remainder;
    }
  }
  if (threadIdx.x == 0) checksum = ~0u;
  __syncthreads();

  const i64 slice_bytes = max((nbytes + blockDim.x - 1) / blockDim.x, i64(256));
  const i64 start = min(threadIdx.x * slice_bytes, nbytes), end = min(start + slice_bytes, nbytes);
  u32 remainder = threadIdx.x == 0 ? ~previous : 0;
  auto add_byte = [&](u8 byte) { remainder = remainder >> 8 ^ tables[0][u8(remainder ^ byte)]; };
  auto add_word = [&](u32 word) {
    word ^= remainder;
    remainder = tables[3][u8(word)] ^ tables[2][u8(word >> 8)] ^ tables[1][u8(word >> 16)] ^ tables[0][word >> 24];
  };
  i64 at = start;
  for (; at < end && u64(data + at) % 16; at++) add_byte(data[at]);
  for (; at + 16 <= end; at += 16) {
    const uint4 words = *(const uint4*)(data + at);
    add_word(words.x);
    add_word(words.y);
    add_word(words.z);
    add_word(words.w);
  }
  for (; at < end; at++) add_byte(data[at]);

  for (u32 following = nbytes - end; following && remainder; following &= following - 1)
    remainder = crc_product(CRC_POWERS.of_bytes[__ffs(following) - 1], remainder);
  if (remainder) atomicXor(&checksum, remainder);
  __syncthreads();
  return checksum;
}
