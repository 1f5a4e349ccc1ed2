"""Render each backend's build files for a list of targets."""

import shlex
from dataclasses import dataclass

from reuse.model import SOURCE_ROOT, SOURCE_SUFFIXES, Backend, Language, Unit

PYPROJECT = """\
[build-system]
requires = ["{package}"]
build-backend = "{module}"
[project]
name = "generated"
version = "1.0"
"""


@dataclass(frozen=True)
class Target:
    name: str
    language: Language
    unit: Unit
    common_flags: tuple[str, ...]

    @property
    def source_path(self) -> str:
        return f"{self.name}/unit{SOURCE_SUFFIXES[self.language]}"

    @property
    def unit_flags(self) -> list[str]:
        return [*self.unit.flags, f"-I{SOURCE_ROOT}/{self.name}"]

    @property
    def compile_flags(self) -> list[str]:
        return [*self.common_flags, *self.unit_flags]


def render_script_target(target: Target) -> list[str]:
    """Install the object itself unless the unit has link flags, which saves a link."""
    compilers = {Language.CXX: "$CXX -fPIC", Language.CUDA: "nvcc"}
    compiler = compilers.get(target.language, "$CC -fPIC")
    object_path = f"{target.name}/{target.name}.o"
    commands = [
        f'COMPILER="{compiler} {" ".join(target.common_flags)}"',
        *target.unit.script_commands,
        f"$COMPILER {shlex.join(target.unit_flags)} -c {target.source_path} -o {object_path}",
    ]
    if target.language is Language.CUDA:
        # A local symbol names one of nvcc's temporary files, which has its process ID.
        commands.append(f"strip --strip-unneeded {object_path}")
    if target.unit.link_flags:
        library_path = f'"$MANYBUILD_PREFIX/lib/{target.name}.so"'
        link_flags = shlex.join(target.unit.link_flags)
        commands.append(f"$COMPILER -shared {link_flags} {object_path} -o {library_path}")
    else:
        commands.append(f'cp {object_path} "$MANYBUILD_PREFIX/lib"')
    return ["(", *commands, ")"]


def render_script(targets: list[Target]) -> dict[str, str]:
    lines = ['mkdir -p "$MANYBUILD_PREFIX/lib"']
    lines += [line for target in targets for line in render_script_target(target)]
    return {"build.sh": "\n".join(lines).replace(SOURCE_ROOT, ".") + "\n"}


def render_cmake_target(target: Target) -> list[str]:
    name, unit = target.name, target.unit
    lines = [
        f"set(UNIT {name})",
        f"add_library({name} {'MODULE' if unit.link_flags else 'OBJECT'} {target.source_path})",
        f"target_compile_options({name} PRIVATE {' '.join(target.compile_flags)})",
        *unit.cmake_commands,
    ]
    if unit.link_flags:
        lines.append(f"target_link_options({name} PRIVATE {' '.join(unit.link_flags)})")
        return [*lines, f"install(TARGETS {name} DESTINATION lib)"]
    # The filter excludes a precompiled header, which is not reproducible.
    objects = f'"$<FILTER:$<TARGET_OBJECTS:{name}>,INCLUDE,/unit[.]>"'
    return [*lines, f"install(FILES {objects} DESTINATION lib RENAME {name}.o)"]


def render_cmake(targets: list[Target]) -> dict[str, str]:
    names = {Language.C: "C", Language.CXX: "CXX", Language.ASSEMBLER: "ASM"}
    used_languages = {target.language for target in targets}
    languages = " ".join(name for key, name in names.items() if key in used_languages)
    lines = [
        "cmake_minimum_required(VERSION 3.20)",
        *(line for target in targets for line in target.unit.cmake_preamble),
        'set(PACKAGE_VERSION 1.0 CACHE STRING "")',
        f"project(generated VERSION ${{PACKAGE_VERSION}} LANGUAGES {languages})",
        *(line for target in targets for line in render_cmake_target(target)),
    ]
    return {"CMakeLists.txt": "\n".join(lines).replace(SOURCE_ROOT, "${CMAKE_SOURCE_DIR}") + "\n"}


def render_setuptools(targets: list[Target]) -> dict[str, str]:
    extensions = "".join(
        f"    Extension({target.name!r}, [{target.source_path!r}], "
        f"extra_compile_args={target.compile_flags}, "
        f"extra_link_args={list(target.unit.link_flags)}),\n"
        for target in targets
    )
    script = f"from setuptools import *\nsetup(packages=[], ext_modules=[\n{extensions}])\n"
    return {
        "pyproject.toml": PYPROJECT.format(package="setuptools", module="setuptools.build_meta"),
        "setup.py": script.replace(SOURCE_ROOT, "."),
    }


def render_meson_target(target: Target) -> str:
    arguments = [
        repr(target.name),
        repr(target.source_path),
        f"{'cpp' if target.language is Language.CXX else 'c'}_args: {target.compile_flags}",
        f"link_args: {list(target.unit.link_flags)}",
        "gnu_symbol_visibility: 'default'",
        "install: true",
        *target.unit.meson_arguments,
    ]
    call = f"python.extension_module({', '.join(arguments)})"
    return call.replace(SOURCE_ROOT, "' + meson.project_source_root() + '")


def render_meson(targets: list[Target]) -> dict[str, str]:
    uses_cxx = any(target.language is Language.CXX for target in targets)
    lines = [
        f"project('generated', {['c', 'cpp'] if uses_cxx else ['c']})",
        "python = import('python').find_installation(pure: false)",
        *map(render_meson_target, targets),
    ]
    return {
        "pyproject.toml": PYPROJECT.format(package="meson-python", module="mesonpy"),
        "meson.build": "\n".join(lines) + "\n",
    }


RENDERERS = {
    Backend.SCRIPT: render_script,
    Backend.CMAKE: render_cmake,
    Backend.SETUPTOOLS: render_setuptools,
    Backend.MESON: render_meson,
}
