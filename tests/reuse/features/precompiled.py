"""Precompiled headers and C++20 modules."""

from reuse.features.snippets import define_inline_function
from reuse.model import Backend, CompilerFamily, Feature, Language, Unit

CALL_CONSTANT = "int get_value(void) { return get_constant(); }\n"
GCC, CLANG = (CompilerFamily.GCC,), (CompilerFamily.CLANG,)
C, CXX = (Language.C,), (Language.CXX,)


def create_header_files(value):
    return {"prefix.h": '#include "constant.h"\n', "constant.h": define_inline_function(value)}


def create_gcc_pch_unit(value, directory, flags=()):
    return Unit(
        source=f'#include "prefix.h"\n{CALL_CONSTANT}',
        files=create_header_files(value),
        script_commands=(f"$COMPILER -c {directory}/prefix.h -o {directory}/prefix.h.gch",),
        flags=("-Werror=invalid-pch", *flags),
    )


def create_gcc_pch_preprocess_unit(value, directory):
    return create_gcc_pch_unit(value, directory, flags=("-fpch-preprocess",))


def create_clang_pch_unit(value, directory):
    command = f"$COMPILER -x c-header -c {directory}/prefix.h -o {directory}/prefix.pch"
    return Unit(
        source=CALL_CONSTANT,
        files=create_header_files(value),
        script_commands=(command,),
        flags=("-include-pch", f"{directory}/prefix.pch"),
    )


def create_cmake_pch_unit(value, directory):
    command = f"target_precompile_headers(${{UNIT}} PRIVATE {directory}/prefix.h)"
    return Unit(
        source=CALL_CONSTANT,
        files=create_header_files(value),
        flags=("-fpch-preprocess",),
        cmake_commands=(command,),
    )


def create_meson_pch_unit(value, directory):
    """The precompiled header also depends on the variant's Python."""
    constant = define_inline_function(f"PY_MINOR_VERSION * 10 + {value}")
    files = {
        "pch/prefix.h": '#include "../guarded.h"\n',
        "guarded.h": '#ifndef GUARDED_H\n#define GUARDED_H\n#include "constant.h"\n#endif\n',
        "constant.h": f"#include <patchlevel.h>\n{constant}",
    }
    return Unit(
        source=f'#include "guarded.h"\n{CALL_CONSTANT}',
        files=files,
        meson_arguments=("c_pch: 'meson_pch/pch/prefix.h'",),
    )


def create_module_unit(value, compile_command, flags):
    interface = f"export module constants;\nexport inline constexpr int constant = {value};\n"
    return Unit(
        source="import constants;\nint get_value() { return constant; }\n",
        files={"constants.cppm": interface},
        script_commands=(f"$COMPILER -std=c++20 {compile_command}",),
        flags=("-std=c++20", *flags),
    )


def create_clang_module_unit(value, directory):
    command = f"--precompile {directory}/constants.cppm -o {directory}/constants.pcm"
    return create_module_unit(value, command, (f"-fprebuilt-module-path={directory}",))


def create_gcc_module_unit(value, directory):
    command = f"-fmodules-ts -x c++ -c {directory}/constants.cppm -o {directory}/constants.o"
    return create_module_unit(value, command, ("-fmodules-ts",))


def create_script_feature(name, create_unit, compiler_families, languages):
    return Feature(
        name=name,
        create_unit=create_unit,
        backends=(Backend.SCRIPT,),
        compiler_families=compiler_families,
        languages=languages,
    )


FEATURES = (
    create_script_feature("gcc_pch", create_gcc_pch_unit, GCC, C),
    create_script_feature("gcc_pch_preprocess", create_gcc_pch_preprocess_unit, GCC, C),
    create_script_feature("clang_pch", create_clang_pch_unit, CLANG, C),
    create_script_feature("gcc_module", create_gcc_module_unit, GCC, CXX),
    create_script_feature("clang_module", create_clang_module_unit, CLANG, CXX),
    Feature(name="cmake_pch", create_unit=create_cmake_pch_unit, backends=(Backend.CMAKE,)),
    Feature(
        name="meson_pch", create_unit=create_meson_pch_unit, backends=(Backend.MESON,), languages=C
    ),
)
