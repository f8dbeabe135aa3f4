// Loads and stores values whose type is known only at run time.
#pragma once
#include "../../../device/kernels/words.cuh"

// In the order of TYPE_CODES in dtypes.py.
enum TypeCode : i64 { BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64 };

// These two convert between a float and the bits of an F16 or a BF16.
__device__ __forceinline__ float widen(TypeCode type, u16 bits) {
  float value = __uint_as_float(u32(bits) << 16);
  if (type == F16) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ __forceinline__ u16 narrow(TypeCode type, float value) {
  u16 bits;
  if (type == F16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  else asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

template <typename T>
__device__ __forceinline__ T load_number(TypeCode type, const u8* row, i64 k) {
  switch (type) {
    case BOOL: return T(row[k] != 0);
    case I8: return T(((const signed char*)row)[k]);
    case I16: return T(((const short*)row)[k]);
    case I32: return T(((const int*)row)[k]);
    case I64: return T(((const i64*)row)[k]);
    case U8: return T(row[k]);
    case U16: return T(((const u16*)row)[k]);
    case U32: return T(((const u32*)row)[k]);
    case U64: return T(((const u64*)row)[k]);
    case F32: return T(((const float*)row)[k]);
    case F64: return T(((const double*)row)[k]);
    default: return T(widen(type, ((const u16*)row)[k]));
  }
}

template <typename T>
__device__ __forceinline__ void store_number(TypeCode type, u8* row, i64 k, T value) {
  switch (type) {
    case BOOL: row[k] = value != 0; break;
    case I8:
    case U8: row[k] = i64(value); break;
    case I16:
    case U16: ((u16*)row)[k] = i64(value); break;
    case I32:
    case U32: ((u32*)row)[k] = i64(value); break;
    case I64: ((i64*)row)[k] = value; break;
    case U64: ((u64*)row)[k] = value; break;
    case F16: asm("cvt.rn.f16.f64 %0, %1;" : "=h"(((u16*)row)[k]) : "d"(double(value))); break;
    case BF16: ((u16*)row)[k] = narrow(type, value); break;
    case F32: ((float*)row)[k] = value; break;
    default: ((double*)row)[k] = value;
  }
}

// A Pack is N values that are loaded and stored at once. N is 1, or 4 for floats that are stored as
// F16, BF16 or F32.
template <typename T, int N>
struct __align__(N * sizeof(T)) Pack {
  T at[N];
};

template <typename T, int N>
__device__ __forceinline__ Pack<T, N> load_pack(TypeCode type, const u8* row, i64 k) {
  if constexpr (N == 1) {
    return {load_number<T>(type, row, k)};
  } else {
    if (type == F32) return ((const Pack<T, N>*)row)[k];
    const Pack<u16, N> bits = ((const Pack<u16, N>*)row)[k];
    return {widen(type, bits.at[0]), widen(type, bits.at[1]), widen(type, bits.at[2]),
            widen(type, bits.at[3])};
  }
}

template <typename T, int N>
__device__ __forceinline__ void store_pack(TypeCode type, u8* row, i64 k, const Pack<T, N>& pack) {
  if constexpr (N == 1) store_number(type, row, k, pack.at[0]);
  else if (type == F32) ((Pack<T, N>*)row)[k] = pack;
  else
    ((Pack<u16, N>*)row)[k] = {narrow(type, pack.at[0]), narrow(type, pack.at[1]),
                               narrow(type, pack.at[2]), narrow(type, pack.at[3])};
}
