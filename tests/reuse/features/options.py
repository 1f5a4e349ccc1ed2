"""Inputs that reach an object through options, option files, environment variables or settings."""

from reuse.features.snippets import (
    INCLUDE_VALUE,
    RETURN_STRUCT_SIZE,
    RETURN_VALUE,
    define_value,
    format_pack_flag,
)
from reuse.model import WHEEL_BACKENDS, Backend, CompilerFamily, Feature, Language, Unit


def create_codegen_flag_unit(value, directory):
    return Unit(source=RETURN_STRUCT_SIZE, flags=(format_pack_flag(value),))


def create_response_file_unit(value, directory):
    files = {"flags.rsp": f"{format_pack_flag(value)}\n"}
    return Unit(source=RETURN_STRUCT_SIZE, files=files, flags=(f"@{directory}/flags.rsp",))


def create_nested_response_file_unit(value, directory):
    return Unit(
        source=RETURN_STRUCT_SIZE,
        files={"inner.rsp": f"{format_pack_flag(value)}\n"},
        setup_commands=('echo "@$PWD/inner.rsp" > outer.rsp',),
        flags=(f"@{directory}/outer.rsp",),
    )


def create_specs_file_unit(value, directory):
    files = {"unit.specs": f"*cc1_options:\n+ {format_pack_flag(value)}\n\n"}
    return Unit(source=RETURN_STRUCT_SIZE, files=files, flags=(f"-specs={directory}/unit.specs",))


def create_debug_info_unit(value, directory):
    """Only a column number in the debug information depends on `value`."""
    files = {"function.h": f"int{' ' * (value + 1)}get_value(void) {{ return 1; }}\n"}
    return Unit(source='#include "function.h"\n', files=files, flags=("-g",))


def create_lto_unit(value, directory):
    files = {"value.h": define_value(value)}
    return Unit(source=INCLUDE_VALUE, files=files, flags=("-flto",), link_flags=("-flto", "-s"))


def create_bitcode_unit(value, directory):
    """Not linked, because the managed clang has no LTO plugin for the linker."""
    return Unit(source=INCLUDE_VALUE, files={"value.h": define_value(value)}, flags=("-flto=thin",))


def create_linker_script_unit(value, directory):
    return Unit(
        source=define_value(1) + RETURN_VALUE,
        files={"exports.map": f"VERSION_{value} {{ global: *; }};\n"},
        link_flags=(f"-Wl,--version-script={directory}/exports.map",),
    )


def create_cpath_unit(value, directory):
    files = {f"option{index}/from_cpath.h": define_value(index) for index in range(4)}
    return Unit(
        source=f"#include <from_cpath.h>\n{RETURN_VALUE}",
        files=files,
        script_commands=(f"export CPATH={directory}/option{value}",),
    )


def create_cxx_standard_unit(value, directory):
    source = f"#define VALUE __cplusplus\n{RETURN_VALUE}"
    return Unit(source=source, settings={"build.cxx-standard": (20, 23)[value]})


FEATURES = (
    Feature(name="codegen_flag", create_unit=create_codegen_flag_unit),
    Feature(name="response_file", create_unit=create_response_file_unit),
    Feature(name="nested_response_file", create_unit=create_nested_response_file_unit),
    Feature(
        name="specs_file",
        create_unit=create_specs_file_unit,
        compiler_families=(CompilerFamily.GCC,),
    ),
    Feature(name="debug_info", create_unit=create_debug_info_unit),
    Feature(name="lto", create_unit=create_lto_unit, compiler_families=(CompilerFamily.GCC,)),
    Feature(
        name="lto_bitcode",
        create_unit=create_bitcode_unit,
        backends=(Backend.SCRIPT,),  # Bitcode records the source path, which CMake makes absolute.
        compiler_families=(CompilerFamily.CLANG,),
    ),
    Feature(name="linker_script", create_unit=create_linker_script_unit),
    Feature(name="cpath_variable", create_unit=create_cpath_unit, backends=(Backend.SCRIPT,)),
    Feature(
        name="cxx_standard_setting",
        create_unit=create_cxx_standard_unit,
        value_count=2,
        backends=WHEEL_BACKENDS,
        languages=(Language.CXX,),
    ),
)
