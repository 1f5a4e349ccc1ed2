"""Build systems find the libraries of `toolchain.packages`, and no others."""

import re

from support.projects import MODULE_SOURCE

CMAKE_LISTS = """
cmake_minimum_required(VERSION 3.26)
project(search VERSION 1.0 LANGUAGES C)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
foreach(package OpenSSL CURL EXPAT Curses zstd LibXml2)
  find_package(${package} QUIET)
  if(${package}_FOUND)
    list(APPEND found ${package})
  endif()
endforeach()
execute_process(COMMAND sh search.sh WORKING_DIRECTORY ${CMAKE_SOURCE_DIR} OUTPUT_VARIABLE others)
message("found: [${found}${others}]")
"""
SEARCH_SCRIPT = """
pkg-config --list-all | cut -d' ' -f1 | grep -E 'ssl|curl|uv|zstd|xml|ncurses|systemd|udev'
for name in curl-config krb5-config xml2-config pg_config; do command -v $name; done
$CC -shared -lzstd -o zstd.so 2>/dev/null && echo -lzstd
python -c '
import glob, sqlite3, ssl, sys, tkinter
for name in "include/openssl/*", "include/sqlite3.h", "lib/libssl.so", "lib/pkgconfig/libffi*":
    print(*glob.glob(f"{sys.base_prefix}/{name}"), end="")
' || echo python is broken
"""


def test_build_tool_libraries_are_not_discoverable(project_with_toolchains):
    project_with_toolchains.write_files({"CMakeLists.txt": CMAKE_LISTS, "search.sh": SEARCH_SCRIPT})
    log = project_with_toolchains.build_single_variant("--configure-only").log
    assert re.search(r"found: \[(.*?)\]", log, re.DOTALL)[1] == ""


def test_meson_finds_only_requested_library(project_with_toolchains):
    files = {
        "pyproject.toml": """
            build-system = { requires = ["meson-python"], build-backend = "mesonpy" }
            project = { name = "tiny", version = "1.0" }
        """,
        "meson.build": """
            project('tiny', 'c')
            assert(not dependency('openssl', required: false).found())
            assert(dependency('ZLIB', method: 'cmake').found())
            python = import('python').find_installation(pure: false)
            python.extension_module('tiny', 'module.c', 'core.c', install: true)
        """,
        "module.c": MODULE_SOURCE,
        "core.c": "int answer(void) { return 1; }\n",
    }
    project_with_toolchains.write_files(files).write_config('toolchain.packages = ["zlib"]')
    assert project_with_toolchains.build_single_variant().answer == 1
