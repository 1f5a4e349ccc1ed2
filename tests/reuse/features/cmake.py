"""State that CMake stores in its build directory."""

from reuse.features.snippets import INCLUDE_VALUE, RETURN_VALUE
from reuse.model import EXTERNAL_ROOT, Backend, Feature, Language, Unit


def format_definition(expression):
    return f'target_compile_definitions(${{UNIT}} PRIVATE "VALUE={expression}")'


def create_probe_unit(value, directory):
    commands = (
        "include(CheckSymbolExists)",
        f"check_symbol_exists(OPTIONAL_API {directory}/library.h HAVE_OPTIONAL_API)",
        format_definition("$<BOOL:${HAVE_OPTIONAL_API}>"),
    )
    files = {"library.h": "#define OPTIONAL_API\n" if value else "#define OBSOLETE_API\n"}
    return Unit(source=RETURN_VALUE, files=files, cmake_commands=commands)


def create_cached_variable_unit(value, directory):
    commands = (
        f"file(STRINGS {directory}/default.txt DEFAULT_VALUE)",
        'set(CACHED_VALUE ${DEFAULT_VALUE} CACHE STRING "")',
        format_definition("${CACHED_VALUE}"),
    )
    return Unit(source=RETURN_VALUE, files={"default.txt": f"{value}\n"}, cmake_commands=commands)


def create_version_unit(value, directory):
    preamble = (
        f"file(STRINGS {directory}/version.txt DEFAULT_VERSION)",
        'set(PACKAGE_VERSION ${DEFAULT_VERSION} CACHE STRING "")',
    )
    return Unit(
        source=RETURN_VALUE,
        files={"version.txt": f"1.{value}\n"},
        cmake_preamble=preamble,
        cmake_commands=(format_definition("${PROJECT_VERSION_MINOR}"),),
    )


def create_configure_file_unit(value, directory):
    commands = (
        f"configure_file({directory}/value.h.in configured/value.h)",
        "target_include_directories(${UNIT} PRIVATE ${CMAKE_BINARY_DIR}/configured)",
    )
    files = {"value.h.in": f"#define VALUE (@CMAKE_SIZEOF_VOID_P@ + {value})\n"}
    return Unit(source=INCLUDE_VALUE, files=files, cmake_commands=commands)


def create_custom_command_unit(value, directory):
    header = "${CMAKE_BINARY_DIR}/generated/value.h"
    commands = (
        f"add_custom_command(OUTPUT {header} DEPENDS {directory}/value.txt",
        f"  COMMAND ${{CMAKE_COMMAND}} -E copy {directory}/value.txt {header})",
        f"target_sources(${{UNIT}} PRIVATE {header})",
        "target_include_directories(${UNIT} PRIVATE ${CMAKE_BINARY_DIR}/generated)",
    )
    files = {"value.txt": f"#define VALUE {value}\n"}
    return Unit(source=INCLUDE_VALUE, files=files, cmake_commands=commands)


def create_external_cache_file_unit(value, directory):
    return Unit(
        source=RETURN_VALUE,
        external_files={"initial-cache.cmake": f'set(EXTERNAL_VALUE {value} CACHE STRING "")\n'},
        settings={"build.cache-files": [f"{EXTERNAL_ROOT}/initial-cache.cmake"]},
        cmake_commands=(format_definition("${EXTERNAL_VALUE}"),),
    )


def create_shell_unit(value, directory):
    commands = ('set(SHELL_OFFSET 0 CACHE STRING "")', format_definition("${SHELL_OFFSET}"))
    source = f"int get_value(void) {{ return VALUE + {value}; }}\n"
    return Unit(source=source, cmake_commands=commands)


def create_cmake_feature(name, create_unit, **attributes):
    return Feature(
        name=name,
        create_unit=create_unit,
        backends=(Backend.CMAKE,),
        languages=(Language.C,),
        **attributes,
    )


FEATURES = (
    create_cmake_feature("cmake_probe", create_probe_unit, value_count=2),
    create_cmake_feature("cmake_cached_variable", create_cached_variable_unit),
    create_cmake_feature("cmake_version", create_version_unit, can_differ_by_variant=False),
    create_cmake_feature("cmake_configure_file", create_configure_file_unit),
    create_cmake_feature("cmake_custom_command", create_custom_command_unit),
    create_cmake_feature(
        "cmake_external_cache_file", create_external_cache_file_unit, can_differ_by_variant=False
    ),
    create_cmake_feature(
        "cmake_shell",
        create_shell_unit,
        shell_command="cmake -G Ninja -S . -B ../build -DSHELL_OFFSET=100",
    ),
)
