// Moves rows by their ids. A row is cut into units of up to 16 bytes. Consecutive threads take
// consecutive units, across the ends of rows, and each thread has four loads in flight.
#include "numbers.cuh"
#include "rows.cuh"

constexpr int THREADS = 256, ITEMS = 4, TILE = THREADS * ITEMS;

// Finds the item of each unit that this thread moves, and the unit's offset within its row.
__device__ __forceinline__ void locate_units(u32 units, i64* items, u32* offsets) {
  const u64 start = u64(blockIdx.x) * TILE;
  const i64 first = start / units;
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    const u32 offset = u32(start - first * units) + threadIdx.x + i * THREADS;
    items[i] = first + offset / units;
    offsets[i] = offset % units;
  }
}

// Gathers into packed rows, with zeros for absent ids. It can take a caller's own ids and output.
template <typename Unit, typename Id>
__device__ __forceinline__ void gather(i64 count, const Id* ids, Unit* out, const StridedRows& from,
                                       u32 units) {
  i64 items[ITEMS], wanted[ITEMS];
  u32 offsets[ITEMS];
  locate_units(units, items, offsets);
#pragma unroll
  for (int i = 0; i < ITEMS; i++) wanted[i] = items[i] < count ? __ldg(ids + items[i]) : -1;
  Unit values[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; i++)
    values[i] =
        has(from, wanted[i]) ? __ldg((const Unit*)row_at(from, wanted[i]) + offsets[i]) : Unit{};
#pragma unroll
  for (int i = 0; i < ITEMS; i++)
    if (items[i] < count) out[u64(blockIdx.x) * TILE + threadIdx.x + i * THREADS] = values[i];
}

// Copies between any two sets of rows. An item whose source is absent gets zeros if `fill`, and is
// otherwise skipped.
template <typename Value, typename Load, typename Store>
__device__ __forceinline__ void move_rows(i64 count, const StridedRows& from, const i64* from_ids,
                                          const StridedRows& to, const i64* to_ids, u32 units, bool fill,
                                          Load load, Store store) {
  i64 items[ITEMS], sources[ITEMS], targets[ITEMS];
  u32 offsets[ITEMS];
  locate_units(units, items, offsets);
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    sources[i] = items[i] < count ? id_at(from_ids, items[i]) : -1;
    targets[i] = items[i] < count ? id_at(to_ids, items[i]) : -1;
  }
  Value values[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    const bool present = has(from, sources[i]) && has(to, targets[i]);
    values[i] = present ? load(row_at(from, sources[i]), offsets[i]) : Value{};
    if (!present && !fill) targets[i] = -1;
  }
#pragma unroll
  for (int i = 0; i < ITEMS; i++)
    if (has(to, targets[i])) store(row_at(to, targets[i]), offsets[i], values[i]);
}

// Does the same where few items move, or few blocks should run. A block takes THREADS items at a
// time, lists those that move, and then copies them. If the ids are `bucketed`, those that do not
// move are last.
template <typename Unit>
__device__ __forceinline__ void move_sparse(i64 count, const StridedRows& from, const i64* from_ids,
                                            const StridedRows& to, const i64* to_ids, u32 units, bool fill,
                                            bool bucketed) {
  __shared__ const Unit* sources[THREADS];
  __shared__ Unit* targets[THREADS];
  __shared__ u32 warp_sums[THREADS / 32];
  for (i64 first = i64(blockIdx.x) * THREADS; first < count; first += i64(gridDim.x) * THREADS) {
    const i64 i = first + threadIdx.x;
    const i64 source = i < count ? id_at(from_ids, i) : -1,
              target = i < count ? id_at(to_ids, i) : -1;
    const bool moves = has(to, target) && (fill || has(from, source));
    const u32 total = __syncthreads_count(moves) * units;
    if (!total && bucketed) return;
    if (!total) continue;
    const u32 position = block_exclusive_sum(u32(moves), warp_sums);
    if (moves) {
      sources[position] = has(from, source) ? (const Unit*)row_at(from, source) : nullptr;
      targets[position] = (Unit*)row_at(to, target);
    }
    __syncthreads();
    for (u32 start = threadIdx.x; start < total; start += TILE) {
      Unit values[ITEMS];
#pragma unroll
      for (u32 j = 0, k = start; j < ITEMS; j++, k += THREADS)
        values[j] = k < total && sources[k / units] ? sources[k / units][k % units] : Unit{};
#pragma unroll
      for (u32 j = 0, k = start; j < ITEMS; j++, k += THREADS)
        if (k < total) targets[k / units][k % units] = values[j];
    }
  }
}

#define MOVES \
  i64 count, StridedRows from, const i64 *from_ids, StridedRows to, const i64 *to_ids, i64 units, i64 fill

#define KERNELS(bytes, Unit)                                                                                        \
  extern "C" __global__ void __launch_bounds__(THREADS)                                                             \
      gather_##bytes(i64 count, const void* ids, i64 id_bytes, Unit* out, StridedRows from, i64 units) {            \
    if (id_bytes == 8)                                                                                              \
      gather(count, (const i64*)ids, out, from, units);                                                             \
    else                                                                                                            \
      gather(count, (const int*)ids, out, from, units);                                                             \
  }                                                                                                                 \
  extern "C" __global__ void __launch_bounds__(THREADS) move_sparse_##bytes(MOVES, i64 bucketed) {                  \
    move_sparse<Unit>(count, from, from_ids, to, to_ids, units, fill, bucketed);                                    \
  }                                                                                                                 \
  extern "C" __global__ void __launch_bounds__(THREADS) move_##bytes(MOVES) {                                       \
    move_rows<Unit>(                                                                                                \
        count, from, from_ids, to, to_ids, units, fill, [](const u8* row, u32 k) { return ((const Unit*)row)[k]; }, \
        [](u8* row, u32 k, Unit value) { ((Unit*)row)[k] = value; });                                               \
  }
KERNELS(16, uint4)
KERNELS(8, u64)
KERNELS(4, u32)
KERNELS(2, u16)
KERNELS(1, u8)

#define CAST(name, T, N)                                                                \
  extern "C" __global__ void __launch_bounds__(THREADS)                                 \
      cast_##name(MOVES, TypeCode from_type, TypeCode to_type) {                        \
    move_rows<Pack<T, N>>(                                                              \
        count, from, from_ids, to, to_ids, units, fill,                                 \
        [=](const u8* row, u32 k) { return load_pack<T, N>(from_type, row, k); },       \
        [=](u8* row, u32 k, Pack<T, N> value) { store_pack(to_type, row, k, value); }); \
  }
CAST(float4, float, 4)
CAST(double, double, 1)
CAST(signed, i64, 1)
CAST(unsigned, u64, 1)

// Converts ids to i64, and adds `shift`. Unless `length` is -1, ids outside the range become -1.
extern "C" __global__ void widen_ids(i64 count, const u8* ids, TypeCode type, i64 first, i64 length,
                                     i64 shift, i64* out) {
  const i64 i = thread_number();
  if (i >= count) return;
  const i64 id = ids ? load_number<i64>(type, ids, i) : i;
  out[i] = u64(id - first) < u64(length) || length < 0 ? id + shift : -1;
}

// If some ids are past the end, `result` gets 1 and one of them.
extern "C" __global__ void find_past_end(i64 count, const u8* ids, TypeCode type, i64 length,
                                         i64* result) {
  const i64 i = thread_number();
  const i64 id = i < count ? load_number<i64>(type, ids, i) : 0;
  const bool past_end = i < count && (type == U64 ? u64(id) >= u64(length) : id >= length);
  if (threadIdx.x % 32 + 1 == __ffs(__ballot_sync(ALL_LANES, past_end))) {
    result[0] = 1;
    result[1] = id;
  }
}

// Rows cross the bus several times faster if their ids are roughly in order, since the GPU then
// meets each page of host memory once. The next three kernels are a counting sort by the ids' top
// bits, with absent ids last.
constexpr int BUCKETS = 1 << 14;

__device__ __forceinline__ u32 bucket_of(i64 id, const StridedRows& rows, int shift) {
  return has(rows, id) ? min(id - rows.first >> shift, BUCKETS - 2ll) : BUCKETS - 1;
}

// Counts the ids in each bucket, and gives each id its position within its bucket.
extern "C" __global__ void __launch_bounds__(THREADS)
    count_buckets(i64 count, const i64* ids, StridedRows rows, i64 shift, u32* sizes, u32* positions) {
  __shared__ u32 warp_sums[THREADS / 32], first_absent;
  const i64 i = thread_number();
  const u32 bucket = i < count ? bucket_of(ids[i], rows, shift) : BUCKETS;
  if (bucket < BUCKETS - 1) positions[i] = take_number(sizes, bucket);
  const u32 absent = bucket == BUCKETS - 1, total = __syncthreads_count(absent);
  if (!total) return;
  if (!threadIdx.x) first_absent = atomicAdd(sizes + BUCKETS - 1, total);
  const u32 before = block_exclusive_sum(absent, warp_sums);
  if (absent) positions[i] = first_absent + before;
}

// Turns the sizes of the buckets into their starts. It runs as one block.
extern "C" __global__ void __launch_bounds__(1024) scan_buckets(i64, uint4* sizes) {
  __shared__ u32 warp_sums[32];
  constexpr int OWN = BUCKETS / 4096;
  uint4 own[OWN];
  u32 sum = 0;
#pragma unroll
  for (int k = 0; k < OWN; k++) {
    own[k] = sizes[threadIdx.x * OWN + k];
    sum += own[k].x + own[k].y + own[k].z + own[k].w;
  }
  u32 start = block_exclusive_sum(sum, warp_sums);
  auto next = [&](u32 size) {
    start += size;
    return start - size;
  };
#pragma unroll
  for (int k = 0; k < OWN; k++)
    sizes[threadIdx.x * OWN + k] = {next(own[k].x), next(own[k].y), next(own[k].z), next(own[k].w)};
}

extern "C" __global__ void order_ids(i64 count, const i64* ids, const i64* other_ids, StridedRows rows,
                                     i64 shift, const u32* starts, const u32* positions,
                                     i64* sorted_ids, i64* sorted_other_ids) {
  const i64 i = thread_number();
  if (i >= count) return;
  const u32 position = starts[bucket_of(ids[i], rows, shift)] + positions[i];
  sorted_ids[position] = ids[i];
  sorted_other_ids[position] = id_at(other_ids, i);
}
