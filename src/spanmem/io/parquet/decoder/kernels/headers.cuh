// Parses page headers, which are in Thrift's compact protocol. The field ids are those of parquet.thrift.
#pragma once
#include "bytes.cuh"

enum ThriftType { STOP, BOOL_TRUE, BOOL_FALSE, I8, I16, I32, I64, DOUBLE, BINARY, STRUCT = 12 };

// Keeps a field of the header, or of the struct in it whose id is `outer`.
__device__ __forceinline__ void keep_field(PageHeader& header, i64 outer, i64 id, i64 value) {
  constexpr int V1 = 5, DICTIONARY = 7, V2 = 8;
  if (outer == 0) {
    if (id == 1) header.kind = value;
    if (id == 2) header.plain_bytes = value;
    if (id == 3) header.stored_bytes = value;
    if (id == 4) header.checksum = u32(value);
  } else if (outer == V1 || outer == DICTIONARY) {
    if (id == 1) header.values = value;
    if (id == 2) header.encoding = value;
    if (id == 3 && outer == V1) header.definition_encoding = value;
    if (id == 4 && outer == V1) header.repetition_encoding = value;
  } else if (outer == V2) {
    if (id == 1) header.values = value;
    if (id == 4) header.encoding = value;
    if (id == 5) header.definition_bytes = value;
    if (id == 6) header.repetition_bytes = value;
    if (id == 7) header.is_compressed = value;
  }
}

// Reads a header. What it lacks is -1 if it is required. The reader tells if it is malformed.
__device__ __forceinline__ PageHeader parse_header(ByteReader& reader) {
  PageHeader header{.kind = -1, .stored_bytes = -1, .plain_bytes = -1, .checksum = -1, .values = -1, .encoding = -1,
                    .definition_encoding = RLE, .repetition_encoding = RLE, .is_compressed = 1};
  i64 outer_id = 0, inner_id = 0;  // of the latest fields at depths 0 and 1
  for (int depth = 0; depth >= 0 && reader.is_sound;) {
    const u32 byte = reader.byte(), type = byte & 15, step = byte >> 4;
    if (type == STOP) {
      depth--;
      continue;
    }
    const i64 id = step ? (depth ? inner_id : outer_id) + step : reader.zigzag();
    if (depth == 0) outer_id = id;
    if (depth == 1) inner_id = id;
    if (type == STRUCT) {
      if (depth++ == 0) inner_id = 0;
      continue;
    }
    i64 value = type == BOOL_TRUE;
    if (type >= I16 && type <= I64) value = reader.zigzag();
    else if (type == BINARY) reader.skip(reader.varint());
    else if (type == I8 || type == DOUBLE) reader.skip(type == I8 ? 1 : 8);
    else if (type > BOOL_FALSE) reader.is_sound = false;
    if (depth < 2) keep_field(header, depth ? outer_id : 0, id, value);
  }
  return header;
}
