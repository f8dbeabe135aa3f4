// Copies between any addresses. Sources may be pinned host memory, where a read that is not a whole
// aligned line wastes the bus. So reads follow the source's alignment, and stores adapt to it.
#include "../../../device/kernels/words.cuh"

// A task with an addend copies offsets, of `width` bytes each.
struct Task { const u8* source; u8* target; i64 nbytes, addend, width; };

constexpr int THREADS = 256, BURST = 4;

__device__ __forceinline__ void store_unaligned(u8* target, ulonglong2 value) {
  const int skew = u64(target) % 4;
  const u32 words[4] = {u32(value.x), u32(value.x >> 32), u32(value.y), u32(value.y >> 32)};
  if (u64(target) % 16 == 0) {
    *(ulonglong2*)target = value;
  } else if (u64(target) % 8 == 0) {
    ((u64*)target)[0] = value.x;
    ((u64*)target)[1] = value.y;
  } else if (skew == 0) {
#pragma unroll
    for (int i = 0; i < 4; i++) ((u32*)target)[i] = words[i];
  } else {
    const int head = 4 - skew;
#pragma unroll
    for (int i = 0; i < 3; i++)
      ((u32*)(target + head))[i] = __funnelshift_r(words[i], words[i + 1], 8 * head);
#pragma unroll
    for (int i = 0; i < 4; i++) target[i < head ? i : 12 + i] = words[i < head ? 0 : 3] >> 8 * i;
  }
}

// The few bytes before or after the aligned words of a task.
__device__ __forceinline__ void copy_edge(const Task& task, int first, int end) {
  const int at = first + threadIdx.x * (task.addend ? task.width : 1);
  if (at >= end) return;
  if (!task.addend) task.target[at] = task.source[at];
  else if (task.width == 4) *(int*)(task.target + at) = *(const int*)(task.source + at) + task.addend;
  else *(i64*)(task.target + at) = *(const i64*)(task.source + at) + task.addend;
}

extern "C" __global__ void __launch_bounds__(THREADS) copy_tasks(const Task* tasks, i64 count) {
  __shared__ Task task;
  for (i64 t = blockIdx.x; t < count; t += gridDim.x) {
    __syncthreads();
    if (threadIdx.x < sizeof(Task) / 8) ((i64*)&task)[threadIdx.x] = ((const i64*)(tasks + t))[threadIdx.x];
    __syncthreads();
    const Task own = task;
    const int nbytes = own.nbytes;
    if (!own.source) {
      for (int at = threadIdx.x; at < nbytes; at += THREADS) own.target[at] = 1;
      continue;
    }
    const int first = min(int(-u64(own.source) % 16), nbytes), end = first + (nbytes - first & -16);
    // One addition moves two narrow offsets, since neither leaves its range.
    const u64 addend = own.width == 4 ? u64(own.addend) * 0x100000001 : own.addend;
    const int line = first - int(u64(own.source + first) % 128);
    for (int at = line + 16 * threadIdx.x; at < end; at += 16 * THREADS * BURST) {
      ulonglong2 values[BURST];
#pragma unroll
      for (int i = 0; i < BURST; i++) {
        const int here = at + 16 * THREADS * i;
        if (here >= first && here < end) values[i] = *(const ulonglong2*)(own.source + here);
      }
#pragma unroll
      for (int i = 0; i < BURST; i++) {
        const int here = at + 16 * THREADS * i;
        if (here >= first && here < end)
          store_unaligned(own.target + here, {values[i].x + addend, values[i].y + addend});
      }
    }
    copy_edge(own, 0, first);
    copy_edge(own, end, nbytes);
  }
}
