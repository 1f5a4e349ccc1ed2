import torch
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

# Check torch's build configuration, not torch.cuda.is_available(): a build host has no GPU.
cuda = torch.version.cuda is not None
extension = (CUDAExtension if cuda else CppExtension)(
    "softcap._C",
    ["csrc/ops.cpp", "csrc/kernel.cu"] if cuda else ["csrc/ops.cpp"],
    define_macros=[("WITH_CUDA", None)] if cuda else [],
    py_limited_api=True,
)
setup(
    ext_modules=[extension],
    cmdclass={"build_ext": BuildExtension},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},  # One wheel for every Python.
)
