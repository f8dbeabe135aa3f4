// Reduces each group's values into its cell, which is the group's place in the result.
//
// A thread combines rows in registers for as long as their group stays the same. Where the cells
// fit shared memory, a block reduces there first, in several copies so that its threads seldom
// meet. Where they outgrow L2, each row of the grid takes a range of the groups.
#include "../compare.cuh"

constexpr int THREADS = 256, ITEMS = 4, TILE = THREADS * ITEMS;

struct Reduction {
  ColumnDescriptor values;
  const int* groups;  // null if there is one
  i64 group_count, copies;  // no copies: straight to the cells
  u8* cells;
  u8* seen;  // null, or for each group whether it had a value
  i64 sign;  // for an extreme row: -1 for the least value, 1 for the greatest, 0 for the first
};

// Counts rows or, if the values have data, adds up earlier counts.
struct Count {
  typedef u64 Cell;
  static __device__ Cell none() { return 0; }
  static __device__ Cell at(const Reduction& job, i64 row) {
    return job.values.data ? ((const u64*)job.values.data)[row] : 1;
  }
  static __device__ void add(const Reduction&, Cell& sum, Cell more) { sum += more; }
  static __device__ void publish(const Reduction&, Cell* cell, Cell more) { atomicAdd(cell, more); }
};

struct FloatSum {
  typedef double Cell;
  static __device__ Cell none() { return 0; }
  static __device__ Cell at(const Reduction& job, i64 row) { return float_at(job.values, row); }
  static __device__ void add(const Reduction&, Cell& sum, Cell more) { sum += more; }
  static __device__ void publish(const Reduction&, Cell* cell, Cell more) { atomicAdd(cell, more); }
};

// Sums exactly, in two's complement. Each carry is passed on by the addition that made it.
template <int WORDS>
struct FixedPointSum {
  struct Cell { u64 words[WORDS]; };
  static __device__ Cell none() { return {}; }
  static __device__ Cell at(const Reduction& job, i64 row) {
    const i128 value = fixed_point_at(job.values, row);
    Cell cell = {u64(value), u64(value >> 64)};
#pragma unroll
    for (int w = 2; w < WORDS; w++)
      cell.words[w] = job.values.width == 32 ? ((const u64*)job.values.data)[4 * row + w]
                                             : u64(value >> 127);
    return cell;
  }
  static __device__ void add(const Reduction&, Cell& sum, const Cell& more) {
    bool carry = false;  // With 128-bit sums here, NVRTC takes seconds longer.
#pragma unroll
    for (int w = 0; w < WORDS; w++) {
      const u64 word = sum.words[w] + more.words[w];
      sum.words[w] = word + carry;
      carry = (word < more.words[w]) | (sum.words[w] < word);
    }
  }
  static __device__ void publish(const Reduction&, Cell* cell, const Cell& more) {
    bool carry = false;
#pragma unroll
    for (int w = 0; w < WORDS; w++) {
      const u64 word = more.words[w] + carry;
      if (word) carry = atomicAdd(cell->words + w, word) + word < word;
    }
  }
};

// This is a call, since a copy at each use takes several times as long to compile.
__device__ __noinline__ int order_of(ColumnDescriptor values, int a, int b) {
  return compare_values(values, a, values, b);
}

// Finds the row with the least or the greatest value. Of equal values, the earliest row wins.
struct ExtremeRow {
  typedef int Cell;
  static __device__ Cell none() { return -1; }
  static __device__ Cell at(const Reduction&, i64 row) { return row; }
  static __device__ bool beats(const Reduction& job, Cell row, Cell best) {
    if (row < 0 || best < 0) return row >= 0;
    const int order = job.sign ? int(job.sign) * order_of(job.values, row, best) : 0;
    return order ? order > 0 : row < best;
  }
  static __device__ void add(const Reduction& job, Cell& best, Cell row) {
    if (beats(job, row, best)) best = row;
  }
  static __device__ void publish(const Reduction& job, Cell* cell, Cell row) {
    for (Cell best = atomicCAS(cell, -1, row); best >= 0 && beats(job, row, best);) {
      const Cell found = atomicCAS(cell, best, row);
      if (found == best) break;
      best = found;
    }
  }
};

template <typename Op, typename Flush>
__device__ __forceinline__ void reduce_rows(i64 count, const Reduction& job, Flush flush) {
  const u32 share = (job.group_count + gridDim.y - 1) / gridDim.y, lowest = blockIdx.y * share;
  int current = -1;
  typename Op::Cell sum = Op::none();
  auto finish = [&] {
    if (current < 0) return;
    flush(current, sum);
    if (job.seen && !job.seen[current]) job.seen[current] = 1;
  };
  for (i64 first = i64(blockIdx.x) * TILE + threadIdx.x; first < count; first += i64(gridDim.x) * TILE) {
    int groups[ITEMS];
    typename Op::Cell values[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      const i64 row = first + i * THREADS;
      groups[i] = row >= count ? -1 : job.groups ? __ldcs(job.groups + row) : 0;
    }
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      const i64 row = first + i * THREADS;
      if (u32(groups[i]) - lowest >= share || is_null(job.values, row)) groups[i] = -1;
      else values[i] = Op::at(job, row);
    }
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      if (groups[i] < 0) continue;
      if (groups[i] == current) {
        Op::add(job, sum, values[i]);
      } else {
        finish();
        current = groups[i];
        sum = values[i];
      }
    }
  }
  finish();
}

template <typename Op>
__device__ __forceinline__ void reduce(i64 count, const Reduction& job) {
  typedef typename Op::Cell Cell;
  extern __shared__ __align__(16) u8 shared[];
  Cell *cells = (Cell*)job.cells, *near = (Cell*)shared;
  const int copies = job.copies, own = threadIdx.x & copies - 1;
  if (!copies)
    return reduce_rows<Op>(count, job, [&](int g, Cell sum) { Op::publish(job, cells + g, sum); });
  for (int i = threadIdx.x; i < job.group_count * copies; i += THREADS) near[i] = Op::none();
  __syncthreads();
  reduce_rows<Op>(count, job, [&](int g, Cell sum) { Op::publish(job, near + g * copies + own, sum); });
  __syncthreads();
  for (int g = threadIdx.x; g < job.group_count; g += THREADS) {
    Cell sum = Op::none();
#pragma unroll 1
    for (int c = 0; c < copies; c++) Op::add(job, sum, near[g * copies + (c + own & copies - 1)]);
    Op::publish(job, cells + g, sum);
  }
}

#define KERNEL(name, Op) \
  extern "C" __global__ void __launch_bounds__(THREADS) name(i64 count, Reduction job) { reduce<Op>(count, job); }
KERNEL(count_values, Count)
KERNEL(sum_floats, FloatSum)
KERNEL(sum_128, FixedPointSum<2>)
KERNEL(sum_256, FixedPointSum<4>)
KERNEL(extreme_rows, ExtremeRow)
