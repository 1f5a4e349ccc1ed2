"""Inputs that reach an object through the preprocessor or a pragma."""

from reuse.features.snippets import INCLUDE_VALUE, RETURN_STRUCT_SIZE, RETURN_VALUE, define_value
from reuse.model import WHEEL_BACKENDS, CompilerFamily, Feature, Language, Unit

GCC, CLANG = (CompilerFamily.GCC,), (CompilerFamily.CLANG,)
OPTIONAL_HEADER_BRANCHES = f"#define VALUE 1\n#else\n#define VALUE 0\n#endif\n{RETURN_VALUE}"


def create_source_unit(value, directory):
    return Unit(source=define_value(value) + RETURN_VALUE)


def create_nested_header_unit(value, directory):
    files = {"value.h": '#include "detail/inner.h"\n', "detail/inner.h": define_value(value)}
    return Unit(source=INCLUDE_VALUE, files=files)


def create_macro_unit(value, directory):
    return Unit(source=RETURN_VALUE, flags=(f"-DVALUE={value}",))


def create_shadowing_header_unit(value, directory):
    """Each increment of `value` adds a header earlier on the include path."""
    files = {f"level{level}/value.h": define_value(level) for level in range(value + 1)}
    flags = tuple(f"-I{directory}/level{level}" for level in (3, 2, 1, 0))
    return Unit(source=INCLUDE_VALUE, files=files, flags=flags)


def create_include_order_unit(value, directory):
    files = {f"option{index}/value.h": define_value(index) for index in range(4)}
    flags = tuple(f"-I{directory}/option{(value + index) % 4}" for index in range(4))
    return Unit(source=INCLUDE_VALUE, files=files, flags=flags)


def create_include_next_unit(value, directory):
    files = {"outer/value.h": "#include_next <value.h>\n", "inner/value.h": define_value(value)}
    flags = (f"-isystem{directory}/outer", f"-isystem{directory}/inner")
    return Unit(source=INCLUDE_VALUE, files=files, flags=flags)


def create_has_include_unit(value, directory):
    source = f'#if __has_include("optional.h")\n{OPTIONAL_HEADER_BRANCHES}'
    return Unit(source=source, files={"optional.h": "\n"} if value else {})


def create_pasted_has_include_unit(value, directory):
    source = (
        "#define PASTE(a, b, c, d) a##b##c##d\n"
        f'#if PASTE(__h, as_in, clu, de)("optional.h")\n{OPTIONAL_HEADER_BRANCHES}'
    )
    return Unit(source=source, files={"optional.h": "\n"} if value else {})


def create_computed_include_unit(value, directory):
    source = f'#define HEADER "value.h"\n#include HEADER\n{RETURN_VALUE}'
    return Unit(source=source, files={"value.h": define_value(value)})


def create_forced_include_unit(value, directory):
    flags = (f"-include{directory}/forced.h",)
    return Unit(source=RETURN_VALUE, files={"forced.h": define_value(value)}, flags=flags)


def create_symlink_header_unit(value, directory):
    files = {f"target{index}.h": define_value(index) for index in range(4)}
    commands = (f"ln -s target{value}.h value.h",)
    return Unit(source=INCLUDE_VALUE, files=files, setup_commands=commands)


def create_generated_header_unit(value, directory):
    commands = ("sed 's/^/#define VALUE /' value.txt > value.h",)
    return Unit(source=INCLUDE_VALUE, files={"value.txt": f"{value}\n"}, setup_commands=commands)


def create_embed_unit(value, directory):
    source = 'const char embedded[] = {\n#embed "data.bin"\n};\n'
    return Unit(source=source, files={"data.bin": f"data {value}"})


def create_python_header_unit(value, directory):
    header = f"#include <patchlevel.h>\n#define VALUE (PY_MINOR_VERSION * 10 + {value})\n"
    return Unit(source=INCLUDE_VALUE, files={"value.h": header})


def create_gcc_target_unit(value, directory):
    """Before gcc 14, the pragma defines __AVX2__ in a compile, but not always under -E."""
    source = (
        '#pragma GCC target("avx2")\n'
        f'#ifdef __AVX2__\n#include "value.h"\n#else\n#define VALUE -1\n#endif\n{RETURN_VALUE}'
    )
    return Unit(source=source, files={"value.h": define_value(value)})


def create_clang_attribute_unit(value, directory):
    source = (
        "#define STRINGIFY_TOKENS(x) #x\n#define STRINGIFY(x) STRINGIFY_TOKENS(x)\n"
        "#pragma clang attribute push"
        "(__attribute__((section(STRINGIFY(SECTION)))), apply_to = function)\n"
        "int get_value(void) { return 1; }\n#pragma clang attribute pop\n"
    )
    return Unit(source=source, flags=(f"-DSECTION=section{value}",))


def create_pragma_pack_unit(value, directory):
    source = f"#pragma pack(ALIGNMENT)\n{RETURN_STRUCT_SIZE}"
    return Unit(source=source, flags=(f"-DALIGNMENT={2**value}",))


FEATURES = (
    Feature(name="source_text", create_unit=create_source_unit),
    Feature(name="nested_header", create_unit=create_nested_header_unit),
    Feature(name="macro_flag", create_unit=create_macro_unit),
    Feature(name="shadowing_header", create_unit=create_shadowing_header_unit),
    Feature(name="include_order", create_unit=create_include_order_unit),
    Feature(name="include_next", create_unit=create_include_next_unit),
    Feature(name="has_include", create_unit=create_has_include_unit, value_count=2),
    Feature(name="pasted_has_include", create_unit=create_pasted_has_include_unit, value_count=2),
    Feature(name="computed_include", create_unit=create_computed_include_unit),
    Feature(name="forced_include", create_unit=create_forced_include_unit),
    Feature(name="symlink_header", create_unit=create_symlink_header_unit),
    Feature(name="generated_header", create_unit=create_generated_header_unit),
    Feature(
        name="embed_directive",
        create_unit=create_embed_unit,
        languages=(Language.C,),
        compiler_families=CLANG,
    ),
    Feature(name="python_header", create_unit=create_python_header_unit, backends=WHEEL_BACKENDS),
    Feature(
        name="pragma_gcc_target",
        create_unit=create_gcc_target_unit,
        languages=(Language.C,),
        compiler_families=GCC,
    ),
    Feature(
        name="pragma_clang_attribute",
        create_unit=create_clang_attribute_unit,
        compiler_families=CLANG,
    ),
    Feature(name="pragma_pack", create_unit=create_pragma_pack_unit, compiler_families=CLANG),
)
