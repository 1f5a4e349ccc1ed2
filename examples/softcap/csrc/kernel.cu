// Includes no torch or Python header, so all variants with one CUDA version share this object.
#include <cuda_runtime.h>

#include <cstdint>

__global__ static void kernel(float* values, int64_t size, float cap) {
  int64_t i = blockIdx.x * static_cast<int64_t>(blockDim.x) + threadIdx.x;
  if (i < size) values[i] = cap * tanhf(values[i] / cap);
}

cudaError_t launch(float* values, int64_t size, float cap, cudaStream_t stream) {
  if (size > 0) kernel<<<(size + 255) / 256, 256, 0, stream>>>(values, size, cap);
  return cudaGetLastError();
}
