// Lists the pages of a column chunk, and checks each header before anything is allocated for it.
#pragma once
#include "headers.cuh"
#include "planning.cuh"

__device__ __forceinline__ bool is_size(i64 value) { return value >= 0 && value < 1ll << 31; }

// Returns the most bytes that a stored byte can stand for.
__device__ __forceinline__ i64 max_ratio(Codec codec) {
  return codec == SNAPPY ? 22 : codec == GZIP ? 1032 : codec == ZSTD ? 32768 : 1;
}

// Says whether the format allows an encoding for a type. One that is newer than ours may be valid.
__device__ __forceinline__ bool suits_type(i64 encoding, PhysicalType type) {
  switch (encoding) {
    case PLAIN: case PLAIN_DICTIONARY: case RLE_DICTIONARY: return true;
    case RLE: return type == BOOLEAN;
    case DELTA_BINARY_PACKED: return type == INT32 || type == INT64;
    case DELTA_LENGTH_BYTE_ARRAY: return type == BYTE_ARRAY;
    case DELTA_BYTE_ARRAY: return type == BYTE_ARRAY || type == FIXED_LEN_BYTE_ARRAY;
    case BYTE_STREAM_SPLIT: return type != BOOLEAN && type != INT96 && type != BYTE_ARRAY;
    default: return encoding > BYTE_STREAM_SPLIT;
  }
}

__device__ __forceinline__ Fault check_header(const PageHeader& header, const ChunkWindow& window, const Leaf& leaf) {
  if (header.position + header.stored_bytes > window.chunk_bytes) return CUT_OFF;
  if (header.encoding < 0 || header.plain_bytes < 0) return BAD_HEADER;
  if (!is_size(header.repetition_bytes) || !is_size(header.definition_bytes)) return BAD_HEADER;
  const i64 max_level_bytes = header.kind == DATA_PAGE_V2 ? min(header.stored_bytes, header.plain_bytes) : 0;
  if (level_bytes_of(header) > max_level_bytes) return BAD_HEADER;
  if (header.plain_bytes > min(window.max_plain_bytes, header.stored_bytes * max_ratio(window.codec))) return BAD_SIZE;
  if (!suits_type(header.encoding, leaf.physical_type)) return BAD_ENCODING;
  if (header.kind != DICTIONARY_PAGE) return NO_FAULT;

  const bool is_first = window.earlier_pages + window.page_count == 0;
  const bool is_plain = header.encoding == PLAIN || header.encoding == PLAIN_DICTIONARY;
  const i64 min_entry_bytes = leaf.physical_type == BYTE_ARRAY ? 4 : leaf.value_bytes;
  return is_first && is_plain && header.values * min_entry_bytes <= header.plain_bytes ? NO_FAULT : BAD_DICTIONARY;
}

__device__ __forceinline__ i64 traits_of(const PageHeader& header, const ChunkWindow& window, const Leaf& leaf) {
  const bool is_coded = header.encoding == RLE_DICTIONARY || header.encoding == PLAIN_DICTIONARY;
  i64 traits = header.kind == DICTIONARY_PAGE ? IS_DICTIONARY : is_coded ? HOLDS_CODES : HOLDS_VALUES;
  if (header.kind != DICTIONARY_PAGE && window.values_left == window.chunk_values) traits |= IS_FIRST_DATA_PAGE;
  if (header.checksum >= 0) traits |= HAS_CHECKSUM;

  bool is_unusual = header.encoding > BYTE_STREAM_SPLIT || (traits & HOLDS_CODES && leaf.physical_type == BOOLEAN);
  // The levels' other encoding, BIT_PACKED, is deprecated.
  is_unusual |= leaf.max_repetition && header.repetition_encoding != RLE;
  is_unusual |= leaf.max_definition && header.definition_encoding != RLE;
  // Arrow 2 and earlier compressed V2 pages that they marked as not compressed.
  is_unusual |= !header.is_compressed && header.stored_bytes != header.plain_bytes;
  return is_unusual ? traits | IS_UNUSUAL : traits;
}

// Completes a sound page's header, and adds the page to its window's totals.
__device__ __forceinline__ void add_page(PageHeader& header, ChunkWindow& window, const Leaf& leaf) {
  const bool has_body = header.stored_bytes > level_bytes_of(header);
  header.is_compressed = header.is_compressed && has_body && window.codec != UNCOMPRESSED;
  header.traits = traits_of(header, window, leaf);
  const ScratchSizes sizes = scratch_sizes_of(header, leaf);
  header.scratch_bytes = sizes.data + sizes.repetitions + sizes.definitions + sizes.views;
  if (window.page_count < window.capacity) window.headers[window.page_count] = header;

  window.page_count++;
  window.scratch_bytes += header.scratch_bytes;
  window.traits |= header.traits;
  if (header.kind == DICTIONARY_PAGE) {
    window.dictionary_entries = header.values;
    window.dictionary_bytes = header.plain_bytes;
  } else {
    window.values_left -= header.values;
  }
}

// Lists the pages of a window, until its values are found, a header cannot be parsed, or one has a fault.
__device__ __forceinline__ void list_window(ChunkWindow& window) {
  const Leaf leaf = *window.leaf;
  while (window.values_left > 0 && window.listed_bytes < window.nbytes) {
    ByteReader reader{.at = window.data + window.listed_bytes, .end = window.data + window.nbytes};
    PageHeader header = parse_header(reader);
    const bool is_data = header.kind == DATA_PAGE || header.kind == DATA_PAGE_V2;
    const bool is_known = is_data || header.kind == DICTIONARY_PAGE;
    if (!reader.is_sound || !is_size(header.stored_bytes) || (is_known && !is_size(header.values))) return;
    header.position = reader.at - window.data;
    window.listed_bytes = header.position + header.stored_bytes;
    if (!is_known || (is_data && !header.values)) continue;
    window.fault = check_header(header, window, leaf);
    if (window.fault) return;
    add_page(header, window, leaf);
  }
}
