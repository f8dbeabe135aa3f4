// Moves a few words between the host and the device with no copy engine.
#include "../device/kernels/words.cuh"

struct WordBatch { u64 words[64]; };

extern "C" __global__ void put_words(const __grid_constant__ WordBatch batch, u64* target) {
  target[threadIdx.x] = batch.words[threadIdx.x];
}

extern "C" __global__ void copy_words(const u64* source, u64* target) {
  target[threadIdx.x] = source[threadIdx.x];
}
