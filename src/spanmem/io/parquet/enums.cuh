// The enumerations of parquet.thrift that kernels use. enums.py has the same numbers.
#pragma once
#include "../../device/kernels/words.cuh"

enum PhysicalType : i64 { BOOLEAN, INT32, INT64, INT96, FLOAT32, FLOAT64, BYTE_ARRAY, FIXED_LEN_BYTE_ARRAY };

enum PageType : i64 { DATA_PAGE, INDEX_PAGE, DICTIONARY_PAGE, DATA_PAGE_V2 };

enum Encoding : i64 {
  PLAIN = 0,
  PLAIN_DICTIONARY = 2,
  RLE = 3,
  DELTA_BINARY_PACKED = 5,
  DELTA_LENGTH_BYTE_ARRAY = 6,
  DELTA_BYTE_ARRAY = 7,
  RLE_DICTIONARY = 8,
  BYTE_STREAM_SPLIT = 9,
};

enum Codec : i64 { UNCOMPRESSED = 0, SNAPPY = 1, GZIP = 2, ZSTD = 6 };
