// Values whose type is known only at run time.
#pragma once
#include "../../../device/kernels/words.cuh"

enum Number : i64 { BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64 };

__device__ __forceinline__ float widen(Number kind, u16 bits) {
  float value = __uint_as_float(u32(bits) << 16);
  if (kind == F16) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ __forceinline__ u16 narrow(Number kind, float value) {
  u16 bits;
  if (kind == F16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  else asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

template <typename T>
__device__ __forceinline__ T load_number(Number kind, const u8* row, i64 k) {
  switch (kind) {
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
    default: return T(widen(kind, ((const u16*)row)[k]));
  }
}

template <typename T>
__device__ __forceinline__ void store_number(Number kind, u8* row, i64 k, T value) {
  switch (kind) {
    case BOOL: row[k] = value != 0; break;
    case I8: case U8: row[k] = i64(value); break;
    case I16: case U16: ((u16*)row)[k] = i64(value); break;
    case I32: case U32: ((u32*)row)[k] = i64(value); break;
    case I64: ((i64*)row)[k] = value; break;
    case U64: ((u64*)row)[k] = value; break;
    case F16: asm("cvt.rn.f16.f64 %0, %1;" : "=h"(((u16*)row)[k]) : "d"(double(value))); break;
    case BF16: ((u16*)row)[k] = narrow(kind, value); break;
    case F32: ((float*)row)[k] = value; break;
    default: ((double*)row)[k] = value;
  }
}

// N values that are loaded and stored at once. Four of them are floats, of any of the REALS.
template <typename T, int N> struct __align__(N * sizeof(T)) Pack { T at[N]; };

template <typename T, int N>
__device__ __forceinline__ Pack<T, N> load_pack(Number kind, const u8* row, i64 k) {
  if constexpr (N == 1) {
    return {load_number<T>(kind, row, k)};
  } else {
    if (kind == F32) return ((const Pack<T, N>*)row)[k];
    const Pack<u16, N> bits = ((const Pack<u16, N>*)row)[k];
    return {widen(kind, bits.at[0]), widen(kind, bits.at[1]), widen(kind, bits.at[2]), widen(kind, bits.at[3])};
  }
}

template <typename T, int N>
__device__ __forceinline__ void store_pack(Number kind, u8* row, i64 k, const Pack<T, N>& pack) {
  if constexpr (N == 1) store_number(kind, row, k, pack.at[0]);
  else if (kind == F32) ((Pack<T, N>*)row)[k] = pack;
  else ((Pack<u16, N>*)row)[k] = {narrow(kind, pack.at[0]), narrow(kind, pack.at[1]),
                                  narrow(kind, pack.at[2]), narrow(kind, pack.at[3])};
}
