// The structs and numbers that the decoding kernels take. structs.py describes their fields.
#pragma once
#include "../../enums.cuh"

constexpr int THREADS = 256;
constexpr int MAX_DEFINITION = 8;

enum Conversion : i64 { LITTLE_ENDIAN_NUMBER, BIG_ENDIAN_NUMBER, JULIAN_TIME, FIXED_BYTES, TEXT };
enum Fault : i64 { NO_FAULT, BAD_LEVELS, BAD_VALUES, BAD_CODE, WIDE_DECIMAL, BAD_LIST_SIZE };

struct __align__(8) View { u32 start, length; };

struct PageHeader {
  i64 chunk, position, kind, stored_bytes, plain_bytes, checksum, values, encoding;
  i64 definition_encoding, repetition_encoding, definition_bytes, repetition_bytes, is_compressed;
};

struct ChunkWindow {
  const u8* data;
  i64 nbytes, values_left;
  PageHeader* headers;
  i64 capacity, page_count, listed_bytes;
};

struct NullMask { u8* mask; i64 definition, is_in_list; };

struct Leaf {
  PhysicalType physical_type;
  i64 value_bytes, max_definition, max_repetition, slot_definition, list_size;
  Conversion conversion;
  i64 nanoseconds_per_unit, decimal_limit, width, rows, slots;
  u8* values;
  int* offsets;
  const u8** text_sources;
  int* list_offsets;
  const NullMask* masks;
  i64 mask_count;
};

struct Page {
  const Leaf* leaf;
  PageType kind;
  Encoding encoding;
  i64 values;
  const u8* data;
  i64 data_bytes;
  const u8* stored_levels;
  i64 repetition_bytes, definition_bytes, first_kept_row, end_kept_row;
  u8* repetitions;
  u8* definitions;
  View* views;

  Fault fault;
  i64 rows, continues_row, present, kept_present, kept_slots, kept_definitions, expanded_bytes;

  const u8* dictionary;
  const View* dictionary_views;
  i64 dictionary_size, first_row, first_slot;
  int* slot_numbers;
  u8* expanded;

  i64 text_bytes, first_text_byte;
};
