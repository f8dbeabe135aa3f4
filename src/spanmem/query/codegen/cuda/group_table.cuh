// The groups of one block of threads, in shared memory.
//
// Groups are numbered as they are met. The first few, which tend to be the largest, have a cell for
// each lane, so that a warp's additions never collide. Each of the others has one cell. A cell has
// LIMBS words of 32 bits for counts and exact sums, since shared memory adds those natively, and
// WIDE words of 64 bits for float sums and extremes.
#pragma once
#include "pipeline.cuh"

constexpr int MAX_GROUPS = 512, CELL_BYTES = 32 << 10, KEY_BYTES = 11 << 10, SLOTS = 1024;
constexpr u64 TOP_BIT = 1ull << 63;

constexpr int at_least_one(int count) { return count < 1 ? 1 : count; }
constexpr int lesser(int a, int b) { return a < b ? a : b; }

template <typename T>
constexpr bool IS_FLOAT = T(0.5) == 0.5;

// Maps numbers to words in the same order, with NaN above all, and back.
template <typename T>
__device__ __forceinline__ u64 to_ordered(T value) {
  if constexpr (IS_FLOAT<T>) {
    const u64 bits = value != value ? 0x7FF8000000000000ull : __double_as_longlong(value);
    return bits & TOP_BIT ? ~bits : bits ^ TOP_BIT;
  } else {
    return T(-1) < T(0) ? u64(value) ^ TOP_BIT : u64(value);
  }
}

template <typename T>
__device__ __forceinline__ T from_ordered(u64 word) {
  if constexpr (IS_FLOAT<T>) return __longlong_as_double(word & TOP_BIT ? word ^ TOP_BIT : ~word);
  else return T(-1) < T(0) ? word ^ TOP_BIT : word;
}

// The keys of a row. One that is null is zeros, and has its bit in `nulls`.
template <int WORDS, int TEXTS>
struct GroupKey {
  u64 words[at_least_one(WORDS)];
  Text texts[at_least_one(TEXTS)];
  u32 nulls;

  __device__ __forceinline__ u32 hash() const {
    u32 hash = nulls;
#pragma unroll
    for (int w = 0; w < WORDS; w++) hash = (hash ^ u32(words[w]) ^ u32(words[w] >> 32) * 31) * 0x9E3779B1u + w;
#pragma unroll
    for (int t = 0; t < TEXTS; t++)
      for (i64 i = 0; i < texts[t].length; i++) hash = (hash ^ texts[t].bytes[i]) * 0x9E3779B1u;
    return (hash ^ hash >> 15) * 0x85EBCA6Bu;
  }

  __device__ __forceinline__ bool equals(const GroupKey& other) const {
    bool equal = nulls == other.nulls;
#pragma unroll
    for (int w = 0; w < WORDS; w++) equal &= words[w] == other.words[w];
#pragma unroll
    for (int t = 0; t < TEXTS; t++) {
      equal &= texts[t].length == other.texts[t].length;
      if (texts[t].bytes != other.texts[t].bytes)
        for (i64 i = 0; equal && i < texts[t].length; i++) equal = texts[t].bytes[i] == other.texts[t].bytes[i];
    }
    return equal;
  }
};

template <int KEY_WORDS, int KEY_TEXTS, int LIMBS, int WIDE>
struct GroupTable {
  typedef GroupKey<KEY_WORDS, KEY_TEXTS> Key;
  static constexpr bool HAS_KEYS = KEY_WORDS + KEY_TEXTS > 0;
  static constexpr int FITTING = lesser(CELL_BYTES / (4 * at_least_one(LIMBS) + 8 * at_least_one(WIDE)), 1024);
  static constexpr int HOT = HAS_KEYS ? at_least_one(FITTING / 64) : 1;
  static constexpr int GROUPS =
      HAS_KEYS ? lesser(lesser(FITTING - 31 * HOT, MAX_GROUPS), KEY_BYTES / sizeof(Key)) : 1;
  static constexpr int CELLS = 31 * HOT + GROUPS;
  static constexpr int FREE = 0, BUSY = -1;

  u64 wide[at_least_one(WIDE)][CELLS];
  Key keys[GROUPS];
  u32 limbs[at_least_one(LIMBS)][CELLS];
  int slots[HAS_KEYS ? SLOTS : 1];  // each is a group plus 1, or FREE or BUSY
  int group_count;                  // which passes GROUPS if the table is overfull

  __device__ __forceinline__ bool is_overfull() const { return *(const volatile int*)&group_count > GROUPS; }
  static __device__ __forceinline__ int first_cell(int group) { return group < HOT ? 32 * group : 31 * HOT + group; }
  static __device__ __forceinline__ int end_cell(int group) { return first_cell(group + 1); }

  // Other threads read a key only once its slot names it. Racecheck cannot follow that, and accepts atomic stores.
  __device__ __forceinline__ void store_key(int group, const Key& key) {
    u64 words[sizeof(Key) / 8];
    memcpy(words, &key, sizeof(Key));
#pragma unroll
    for (int w = 0; w < sizeof(Key) / 8; w++) atomicExch((u64*)&keys[group] + w, words[w]);
  }

  // Gives this thread's cell of a key's group, or -1 if the table is overfull.
  __device__ __forceinline__ int cell_of(const Key& key) {
    if constexpr (!HAS_KEYS) {
      if (!*(volatile int*)&group_count) atomicExch(&group_count, 1);
      return threadIdx.x % 32;
    }
    for (u32 slot = key.hash() / (0x100000000ull / SLOTS);;) {
      int entry = *(volatile int*)&slots[slot];
      if (entry == FREE && (entry = atomicCAS(&slots[slot], FREE, BUSY)) == FREE) {
        entry = atomicAdd(&group_count, 1) + 1;
        if (entry <= GROUPS) store_key(entry - 1, key);
        __threadfence_block();
        atomicExch(&slots[slot], entry);
      }
      if (entry == BUSY) continue;
      if (entry > GROUPS) return -1;
      if (keys[entry - 1].equals(key)) return first_cell(entry - 1) + (entry <= HOT ? threadIdx.x % 32 : 0);
      slot = (slot + 1) % SLOTS;
    }
  }

  template <int LIMB>
  __device__ __forceinline__ void count_row(int cell) { atomicAdd(&limbs[LIMB][cell], 1u); }

  // Adds in two's complement. Each carry is passed on by the addition that made it.
  template <int FIRST, int COUNT>
  __device__ __forceinline__ void add(int cell, i128 value) {
    u32 carry = 0;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const u32 limb = u32(value >> lesser(32 * i, 127)) + carry;
      if (limb) carry = atomicAdd(&limbs[FIRST + i][cell], limb) + limb < limb;
    }
  }

  template <int AT>
  __device__ __forceinline__ void add_float(int cell, double value) { atomicAdd((double*)&wide[AT][cell], value); }

  template <int AT>
  __device__ __forceinline__ void keep_greater(int cell, u64 word) {
    if (word > *(volatile u64*)&wide[AT][cell]) atomicMax(&wide[AT][cell], word);
  }

  template <int AT, typename T>
  __device__ __forceinline__ void keep_max(int cell, T value) { keep_greater<AT>(cell, to_ordered(value)); }

  template <int AT, typename T>
  __device__ __forceinline__ void keep_min(int cell, T value) { keep_greater<AT>(cell, ~to_ordered(value)); }

  // The rest combine a group's cells, once all threads have passed a barrier.

  template <int LIMB>
  __device__ __forceinline__ i64 total_count(int group) const {
    i64 total = 0;
    for (int cell = first_cell(group); cell < end_cell(group); cell++) total += limbs[LIMB][cell];
    return total;
  }

  // Stores a sum as SIZE limbs. One that it has no room for can only repeat the sign.
  template <int FIRST, int COUNT, int SIZE>
  __device__ __forceinline__ void store_total(int group, u32* target) const {
    u64 column = 0;
    u32 limb = 0;
#pragma unroll 1
    for (int i = 0; i < SIZE; i++) {
      if (i < COUNT) {
#pragma unroll 1
        for (int cell = first_cell(group); cell < end_cell(group); cell++) column += limbs[FIRST + i][cell];
      }
      target[i] = limb = i < COUNT ? u32(column) : u32(int(limb) >> 31);
      column >>= 32;
    }
  }

  template <int AT>
  __device__ __forceinline__ double total_float(int group) const {
    double total = 0;
    for (int cell = first_cell(group); cell < end_cell(group); cell++) total += __longlong_as_double(wide[AT][cell]);
    return total;
  }

  template <int AT>
  __device__ __forceinline__ u64 greatest_word(int group) const {
    u64 greatest = 0;
    for (int cell = first_cell(group); cell < end_cell(group); cell++) greatest = max(greatest, wide[AT][cell]);
    return greatest;
  }

  template <int AT, typename T>
  __device__ __forceinline__ T total_max(int group) const { return from_ordered<T>(greatest_word<AT>(group)); }

  template <int AT, typename T>
  __device__ __forceinline__ T total_min(int group) const { return from_ordered<T>(~greatest_word<AT>(group)); }
};
