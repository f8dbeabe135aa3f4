// The struct that the decompression kernels take. structs.py describes its fields.
#pragma once
#include "../enums.cuh"

constexpr int SLACK_BYTES = 32;

enum Verdict : i64 { SOUND, WRONG_CHECKSUM, MALFORMED, UNUSUAL_FRAMING };

struct StoredPage {
  const u8* stored;
  i64 stored_bytes;
  i64 level_bytes;  // at the start, and never compressed
  i64 checksum;     // or -1
  Codec codec;
  u8* target;
  i64 target_bytes;
  Verdict verdict;
};
