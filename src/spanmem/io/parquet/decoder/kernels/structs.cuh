// The structs and numbers that the decoding kernels take. structs.py describes their fields.
#pragma once
#include "../../enums.cuh"

constexpr int THREADS = 256;
constexpr int MAX_DEFINITION = 8;

enum Conversion : i64 { LITTLE_ENDIAN_NUMBER, BIG_ENDIAN_NUMBER, JULIAN_TIME, FIXED_BYTES, TEXT };
enum Fault : i64 {
  NO_FAULT, BAD_HEADER, CUT_OFF, BAD_SIZE, BAD_ENCODING, BAD_DICTIONARY,
  BAD_LEVELS, BAD_VALUES, BAD_CODE, WIDE_DECIMAL, BAD_LIST_SIZE, BEGINS_IN_LIST, BAD_ROW_COUNT,
};
enum Trait : i64 {
  IS_DICTIONARY = 1, HOLDS_CODES = 2, HOLDS_VALUES = 4, IS_FIRST_DATA_PAGE = 8, HAS_CHECKSUM = 16, IS_UNUSUAL = 32,
};

struct __align__(8) View { u32 start, length; };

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
  u8* scratch;
};

struct PageHeader {
  i64 position, kind, stored_bytes, plain_bytes, checksum, values, encoding;
  i64 definition_encoding, repetition_encoding, definition_bytes, repetition_bytes, is_compressed;
  i64 scratch_bytes, traits;
};

struct ChunkWindow {
  const Leaf* leaf;
  const u8* data;
  i64 nbytes, chunk_bytes, chunk_values;
  Codec codec;
  i64 max_plain_bytes, earlier_pages;
  PageHeader* headers;
  i64 capacity, values_left;

  Fault fault;
  i64 page_count, listed_bytes, scratch_bytes, traits, dictionary_entries, dictionary_bytes;
};

struct PageRange {
  const Leaf* leaf;
  Codec codec;
  const PageHeader* headers;
  i64 page_count;
  const u8* origin;
  u8* scratch;
  i64 first_page, first_page_of_chunk, first_kept_row, end_kept_row, end_row;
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
  i64 traits;
  const Page* first_of_chunk;
  i64 end_row;

  Fault fault;
  i64 rows, continues_row, present, kept_present, kept_slots, kept_definitions, expanded_bytes;

  i64 first_row, first_slot, scratch_offset, first_text_byte;

  int* slot_numbers;
  u8* expanded;
  i64 text_bytes;
};

struct LeafTotals {
  Page* pages;
  i64 page_count;

  Fault fault;
  i64 faulty_page, slots, definitions, max_present, expanded_bytes, scratch_bytes, text_bytes;
};

struct CodedDictionary {
  Page* page;
  u8* text;
  i64 text_offset;
  i64* bounds;
  const int* new_codes;
};
