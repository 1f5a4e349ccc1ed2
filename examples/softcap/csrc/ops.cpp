#ifndef Py_LIMITED_API  // torch 2.6 does not define it for py_limited_api=True.
#define Py_LIMITED_API 0x030A0000
#endif
#include <Python.h>

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <cmath>

static at::Tensor on_cpu(const at::Tensor& x, double cap) {
  at::Tensor result = x.clone(at::MemoryFormat::Contiguous);
  float* values = result.data_ptr<float>();
  for (int64_t i = 0; i < result.numel(); ++i) values[i] = cap * std::tanh(values[i] / cap);
  return result;
}

TORCH_LIBRARY(softcap, library) { library.def("softcap(Tensor x, float cap) -> Tensor"); }
TORCH_LIBRARY_IMPL(softcap, CPU, library) { library.impl("softcap", on_cpu); }

#ifdef WITH_CUDA
#include <c10/cuda/CUDAGuard.h>

cudaError_t launch(float* values, int64_t size, float cap, cudaStream_t stream);

static at::Tensor on_gpu(const at::Tensor& x, double cap) {
  c10::cuda::CUDAGuard device(x.device());
  at::Tensor result = x.clone(at::MemoryFormat::Contiguous);
  auto stream = c10::cuda::getCurrentCUDAStream();
  C10_CUDA_CHECK(launch(result.data_ptr<float>(), result.numel(), cap, stream));
  return result;
}

TORCH_LIBRARY_IMPL(softcap, CUDA, library) { library.impl("softcap", on_gpu); }
#endif

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C"};

PyMODINIT_FUNC PyInit__C() { return PyModuleDef_Init(&definition); }
