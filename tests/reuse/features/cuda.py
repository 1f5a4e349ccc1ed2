"""Inputs of nvcc, of its device passes and of its host compiler."""

from reuse.features.snippets import define_value
from reuse.model import Backend, CompilerFamily, Feature, Language, Unit

KERNEL = "__global__ void store_value(int *output) { *output = VALUE; }\n"


def create_device_inputs_unit(value, directory):
    """One bit of `value` is in a header of the device pass, the other in an options file.

    They share a unit because each run of nvcc takes seconds.
    """
    source = (
        '#ifdef __CUDA_ARCH__\n#include "low_bit.h"\n#else\n#define LOW_BIT 0\n#endif\n'
        f"#define VALUE (2 * HIGH_BIT + LOW_BIT)\n{KERNEL}"
    )
    high_bit, low_bit = divmod(value, 2)
    files = {"low_bit.h": f"#define LOW_BIT {low_bit}\n", "nvcc.rsp": f"-DHIGH_BIT={high_bit}\n"}
    return Unit(source=source, files=files, flags=("--options-file", f"{directory}/nvcc.rsp"))


def create_host_response_file_unit(value, directory):
    return Unit(
        source=define_value(1) + KERNEL,
        files={"host.rsp": f"-falign-functions={64 << value}\n"},
        flags=("-Xcompiler", f"@{directory}/host.rsp"),
    )


def create_cuda_feature(name, create_unit):
    return Feature(
        name=name,
        create_unit=create_unit,
        backends=(Backend.SCRIPT,),
        languages=(Language.CUDA,),
        compiler_families=(CompilerFamily.GCC,),
    )


FEATURES = (
    create_cuda_feature("cuda_device_inputs", create_device_inputs_unit),
    create_cuda_feature("cuda_host_response_file", create_host_response_file_unit),
)
