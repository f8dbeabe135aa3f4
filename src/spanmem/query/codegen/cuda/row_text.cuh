// Comparing, searching and slicing text. See row_functions.cuh.
#pragma once

#include "row_numbers.cuh"

struct Text {
  const u8* bytes;
  i64 length;
};

namespace fn {

// In a pattern with wildcards, this byte stands for any one character.
constexpr u8 ANY_CHARACTER = 0xff;

ROW_FUNCTION bool same_bytes(const u8* a, const u8* b, i64 count) {
#pragma unroll 1
  for (i64 at = 0; at < count; ++at) {
    if (a[at] != b[at]) return false;
  }
  return true;
}

// Gives a number with the sign of a - b, in the order of their bytes.
ROW_FUNCTION i64 compare(Text a, Text b) {
  const i64 shared = a.length < b.length ? a.length : b.length;
#pragma unroll 1
  for (i64 at = 0; at < shared; ++at) {
    if (a.bytes[at] != b.bytes[at]) return int(a.bytes[at]) - int(b.bytes[at]);
  }
  return a.length - b.length;
}

ROW_FUNCTION bool equal(Text a, Text b) { return a.length == b.length && same_bytes(a.bytes, b.bytes, a.length); }
ROW_FUNCTION bool less(Text a, Text b) { return compare(a, b) < 0; }

ROW_FUNCTION bool starts_character(u8 byte) { return (byte & 0xc0) != 0x80; }

ROW_FUNCTION i64 count_characters(Text text) {
  i64 count = 0;
  for (i64 at = 0; at < text.length; ++at) count += starts_character(text.bytes[at]);
  return count;
}

// Gives the offset that lies some characters after another, or the text's end.
ROW_FUNCTION i64 advance(Text text, i64 at, i64 characters) {
  for (; characters > 0 && at < text.length; --characters) {
    do ++at;
    while (at < text.length && !starts_character(text.bytes[at]));
  }
  return at;
}

// Takes up to `count` characters from an offset, which counts from the end if it is negative.
ROW_FUNCTION Text slice(Text text, i64 offset, i64 count) {
  if (offset < 0) offset += count_characters(text);
  if (offset < 0 && count > 0 && count < MAX_WORD) count += offset;
  const i64 start = advance(text, 0, offset);
  const i64 end = count >= text.length ? text.length : advance(text, start, count);
  return {text.bytes + start, end - start};
}

// Takes the first `count` characters, or all but the last -`count`.
ROW_FUNCTION Text head(Text text, i64 count) {
  return {text.bytes, advance(text, 0, count < 0 ? count_characters(text) + count : count)};
}

// Takes the last `count` characters, or all but the first -`count`.
ROW_FUNCTION Text tail(Text text, i64 count) {
  if (count < -text.length) count = 0;
  const i64 start = advance(text, 0, count < 0 ? -count : count_characters(text) - count);
  return {text.bytes + start, text.length - start};
}

// The three match_ functions look for a segment of a pattern from the offset `from` on, and give
// the offset at which it ends. They give -1 if it is not there, or if `from` is -1.

template <bool WILDCARDS>
ROW_FUNCTION i64 match_start(Text text, i64 from, Text segment) {
  if (from < 0 || segment.length > text.length - from) return -1;
  if constexpr (!WILDCARDS) {
    return same_bytes(text.bytes + from, segment.bytes, segment.length) ? from + segment.length : -1;
  } else {
    for (i64 at = 0; at < segment.length; ++at) {
      if (from == text.length) return -1;
      if (segment.bytes[at] == ANY_CHARACTER) from = advance(text, from, 1);
      else if (segment.bytes[at] != text.bytes[from++]) return -1;
    }
    return from;
  }
}

template <bool WILDCARDS>
ROW_FUNCTION i64 match_end(Text text, i64 from, Text segment) {
  i64 start = text.length - segment.length;
  if constexpr (WILDCARDS) start = advance(text, 0, count_characters(text) - count_characters(segment));
  return from < 0 || start < from ? -1 : match_start<WILDCARDS>(text, start, segment);
}

ROW_FUNCTION int lowest_set_bit(u64 bits) {
#ifdef __CUDA_ARCH__
  return __ffsll(bits) - 1;
#else
  return __builtin_ctzll(bits);
#endif
}

// Finds a segment that is not empty. It reads aligned words, each of which holds some of the text,
// and tests eight places at once for the segment's first three bytes.
LONG_ROW_FUNCTION i64 find(Text text, i64 from, Text segment) {
  constexpr u64 ONES = 0x0101010101010101ull, HIGH_BITS = ONES << 7;
  const i64 last_start = text.length - segment.length;
  if (from > last_start) return -1;
  const int lead = segment.length < 3 ? int(segment.length) - 1 : 2;
  const u64 last = segment.bytes[lead] * ONES;
  const u64 middle = segment.bytes[lead > 0 ? lead - 1 : 0] * ONES, first = segment.bytes[0] * ONES;
  const u64 middle_counts = lead > 0 ? ~0ull : 0, first_counts = lead > 1 ? ~0ull : 0;
  u64 before = 0;
#pragma unroll 1
  for (i64 at = from - i64(u64(text.bytes + from) & 7); at <= last_start + lead; at += 8) {
    const u64 word = *reinterpret_cast<const u64*>(text.bytes + at);
    const u64 one_back = word << 8 | before >> 56, two_back = word << 16 | before >> 48;
    const u64 differences = (word ^ last) | ((one_back ^ middle) & middle_counts) | ((two_back ^ first) & first_counts);
    // This marks every zero byte, and perhaps some bytes above one.
    for (u64 marks = (differences - ONES) & ~differences & HIGH_BITS; marks; marks &= marks - 1) {
      const i64 start = at + lowest_set_bit(marks) / 8 - lead;
      const bool is_within = start >= from && start <= last_start;
      if (is_within && same_bytes(text.bytes + start, segment.bytes, segment.length)) return start + segment.length;
    }
    before = word;
  }
  return -1;
}

template <bool WILDCARDS>
ROW_FUNCTION i64 match_anywhere(Text text, i64 from, Text segment) {
  if (from < 0 || !segment.length) return from;
  if constexpr (!WILDCARDS) return find(text, from, segment);
  for (; from < text.length; from = advance(text, from, 1)) {
    const i64 end = match_start<true>(text, from, segment);
    if (end >= 0) return end;
  }
  return -1;
}

}  // namespace fn
