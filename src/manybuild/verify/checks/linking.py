"""Check that each library and symbol that a binary imports resolves on a user's system."""

import posixpath
import re
from pathlib import Path

from manybuild.binary import cxx_abi, manylinux
from manybuild.binary.artifact_kind import ArtifactKind
from manybuild.binary.binary_info import BinaryInfo
from manybuild.errors import Finding, format_truncated_list
from manybuild.verify import glibc_symbols, library_families
from manybuild.verify.context import CheckContext, Findings, WarningFinding
from manybuild.verify.library_resolver import LibraryResolver

# These libraries version every symbol, so an unversioned import cannot come from them.
_FULLY_VERSIONED_LIBRARY = re.compile(
    r"(lib(c|m|mvec|dl|rt|pthread|util|stdc\+\+|gcc_s|atomic)\.so|ld-linux).*"
)
_PACKAGE_WITHOUT_LIBRARIES = re.compile(r"-.*|python(-abi)?|libgcc(-ng)?|libstdcxx(-ng)?")
_GPU_LIBRARY_PACKAGE = re.compile(r"(nvidia|cuda|rocm)(-.*)?|torch")
INTERPRETER_OR_SANITIZER_SYMBOL = re.compile(r"_?Py|__(asan|tsan|ubsan|sanitizer)_")


class _LinkChecker:
    def __init__(self, context: CheckContext, resolver: LibraryResolver | None) -> None:
        self.context, self.resolver = context, resolver
        artifact = context.artifact
        self.binaries = [
            b for b in context.native_binaries if b.kind in ("extension", "library", "program")
        ]
        self.install_paths = {context.get_install_path(member.path) for member in artifact.members}
        self.directories = {posixpath.dirname(location) or "." for location in self.install_paths}
        self.paths_by_library = {b.soname: b.path for b in artifact.binaries if b.soname}
        self.paths_by_library |= {
            posixpath.basename(member.path): member.path for member in artifact.members
        }
        self.preloads_libraries = any(member.loads_libraries for member in artifact.members)
        # A library that one binary resolves may already be loaded when another binary requests it.
        inherited_directories = {
            directory
            for binary in self.binaries
            if binary.uses_dt_rpath
            for directory in self.list_search_directories(binary)
        }
        self.reachable_libraries = {
            name
            for binary in self.binaries
            for directories in [
                {
                    *self.list_search_directories(binary),
                    *(inherited_directories if self.is_dependency(binary) else ()),
                }
            ]
            for name in binary.needed
            if any(posixpath.normpath(f"{f}/{name}") in self.install_paths for f in directories)
        }

    def list_search_directories(self, binary: BinaryInfo) -> list[str]:
        directories = self.context.list_rpath_directories(binary)
        return (
            [*directories, "lib"]
            if self.context.artifact.kind == ArtifactKind.CONDA
            else directories
        )

    def is_dependency(self, binary: BinaryInfo) -> bool:
        return any({binary.name, binary.soname} & set(other.needed) for other in self.binaries)

    def find_external_library(self, binary: BinaryInfo, name: str) -> Path | None:
        return (
            self.resolver.find_library(name, self.list_search_directories(binary))
            if self.resolver
            else None
        )

    def check_libraries(self) -> Findings:
        missing_by_problem: dict[tuple[type[Finding], str], list[tuple[str, str]]] = {}
        for binary in self.binaries:
            for name in binary.needed:
                if problem := self.classify_missing_library(binary, name):
                    missing_by_problem.setdefault(problem, []).append((binary.path, name))
        for (finding_type, reason), pairs in missing_by_problem.items():
            paths, names = zip(*pairs, strict=True)
            yield finding_type(
                cause="shared-library-missing",
                evidence=f"{format_truncated_list(paths)} depends on "
                f"{format_truncated_list(names, 6)}, {_PROBLEM_MESSAGES[reason][0]}",
                fix=_PROBLEM_MESSAGES[reason][1],
            )

    def classify_missing_library(
        self, binary: BinaryInfo, name: str
    ) -> tuple[type[Finding], str] | None:
        context = self.context
        if (
            manylinux.is_system_library(name)
            or name in self.reachable_libraries
            or self.find_external_library(binary, name)
        ):
            return None
        if name in self.paths_by_library:
            if self.preloads_libraries:
                return None
            # The user of an archive can add the directory to the library path, as its documentation
            # may instruct.
            return (
                WarningFinding if context.artifact.kind == ArtifactKind.ARCHIVE else Finding,
                "unreachable",
            )
        if library_families.is_library_in_family(name, context.expectations.excluded_libraries):
            return None
        if not self.resolver and self.may_be_provided_by_requirements(binary, name):
            return None
        if not context.has_recipe and library_families.get_library_platform(name) == (
            context.expectations.accel or ""
        ):
            return WarningFinding, "toolkit"
        return Finding, "absent"

    def may_be_provided_by_requirements(self, binary: BinaryInfo, name: str) -> bool:
        """Return whether a required package could provide the library `name` for `binary`.

        This is a heuristic for when those packages are not installed.
        """
        requires = self.context.declared_metadata.requires
        if self.context.artifact.kind == ArtifactKind.CONDA:
            return not all(map(_PACKAGE_WITHOUT_LIBRARIES.fullmatch, requires))
        if library_families.is_library_in_family(name, library_families.TORCH_GLOBS):
            return "torch" in requires or self.context.expectations.uses_torch
        if library_families.get_library_platform(name) and any(
            map(_GPU_LIBRARY_PACKAGE.fullmatch, requires)
        ):
            return True
        if name == "libgomp.so.1" and "torch" in requires:  # torch's wheels include it.
            return True
        stem = re.sub(r"^lib|[-_.].*", "", name).lower()
        has_external_rpath = any(
            directory not in self.directories for directory in self.list_search_directories(binary)
        )
        matches_package_name = any(
            stem in (package.removeprefix("lib").split("-")) for package in requires
        )
        return matches_package_name or (has_external_rpath and bool(requires))

    def check_symbols(self) -> Findings:
        context = self.context
        for binary in self.binaries:
            if library_families.is_bundled(binary) or not (
                missing_symbols := self.list_unresolved_symbols(binary)
            ):
                continue
            # A plugin may import symbols from the package that loads it.
            has_unchecked_requirements = not self.resolver and context.declared_metadata.requires
            finding_type = (
                WarningFinding
                if has_unchecked_requirements and binary.kind == "library"
                else Finding
            )
            yield describe_undefined_symbols(binary.path, missing_symbols, context, finding_type)
        for binary in context.project_binaries:
            if binary.kind == "static library" and (symbols := self.list_too_new_symbols(binary)):
                yield describe_undefined_symbols(binary.path, symbols, context)

    def list_too_new_symbols(self, archive: BinaryInfo) -> list[str]:
        """Return the unversioned symbols that `archive` imports from a newer glibc."""
        context = self.context
        symbols = {
            name
            for name in archive.symbols.imported
            if glibc_symbols.get_first_release(name)
            and not (is_in_glibc(name, context) or name in glibc_symbols.NONSHARED_SYMBOLS)
            and not library_families.matches_any_glob(name, context.exemptions.symbols)
        }
        return sorted(symbols.difference(*(b.symbols.exported for b in context.artifact.binaries)))

    def list_unresolved_symbols(self, binary: BinaryInfo) -> list[str]:
        external_paths = {
            name: path
            for name in binary.needed
            if (path := self.find_external_library(binary, name))
        }
        unavailable_libraries = {
            name
            for name in binary.needed
            if not (
                name in external_paths
                or name in self.paths_by_library
                or _FULLY_VERSIONED_LIBRARY.fullmatch(name)
            )
        }
        c_library_globs = library_families.DRIVER_GLOBS + library_families.SANITIZER_GLOBS
        if any(
            not (
                manylinux.is_system_library(n)
                or library_families.is_library_in_family(n, c_library_globs)
            )
            for n in unavailable_libraries
        ):
            return []  # An unavailable library could define any symbol.
        if self.context.expectations.uses_torch and not self.resolver:
            return []
        missing = {
            name
            for name, library in binary.symbols.imported.items()
            if not (library in unavailable_libraries or manylinux.is_system_library(library))
            and not INTERPRETER_OR_SANITIZER_SYMBOL.match(name)
            and (
                name.startswith("_Z")
                or not unavailable_libraries
                or glibc_symbols.get_first_release(name)
            )
        }
        missing = remove_exported_symbols(missing, self.context)
        # The C++ runtime's symbols have no version if they resolve through another library,
        # or from a sanitizer, which replaces `new` and `delete`.
        has_indirect_runtime = "libstdc++.so.6" not in binary.needed and (
            external_paths or {*binary.needed} & {*self.paths_by_library}
        )
        if has_indirect_runtime or any(
            library_families.is_library_in_family(name, library_families.SANITIZER_GLOBS)
            for name in binary.needed
        ):
            missing = {name for name in missing if not cxx_abi.is_cxx_runtime_symbol(name)}
        exempt_globs = self.context.exemptions.symbols
        # A file that was linked without -lm or -lpthread has no version on their symbols.
        missing = {n for n in missing if not is_in_glibc(n, self.context)}
        missing = {n for n in missing if not library_families.matches_any_glob(n, exempt_globs)}
        if self.resolver:
            missing = self.resolver.filter_unresolved_symbols(
                missing, list(external_paths.values())
            )
        return sorted(missing)


_PROBLEM_MESSAGES = {
    "absent": (
        "which is not in the artifact or its requirements, and is not a system library",
        "Bundle it, or require the package that provides it. If users install it separately, "
        "list it in package.exclude.",
    ),
    "toolkit": (
        "so its users must install the GPU toolkit",
        "Require the toolkit's packages, such as nvidia-cublas-cu12, or document the dependency.",
    ),
    "unreachable": (
        "which is in the artifact, but not on the RPATH",
        "Add an $ORIGIN-relative RPATH to its directory, for example with CMAKE_INSTALL_RPATH.",
    ),
}


def check_linking(context: CheckContext, resolver: LibraryResolver | None) -> Findings:
    checker = _LinkChecker(context, resolver)
    yield from checker.check_libraries()
    yield from checker.check_symbols()


def remove_exported_symbols(symbols: set[str], context: CheckContext) -> set[str]:
    """Return the `symbols` that no shared library or executable of the artifact exports."""
    for binary in context.artifact.binaries:
        if symbols and binary.kind not in ("static library", "object"):
            symbols = symbols - binary.symbols.exported
    return symbols


def is_in_glibc(symbol: str, context: CheckContext) -> bool:
    """Return whether the artifact's minimum glibc version exports `symbol`."""
    release = glibc_symbols.get_first_release(symbol)
    min_glibc = context.expectations.min_glibc or release
    return bool(
        release
        and min_glibc
        and manylinux.get_version_sort_key(release) <= manylinux.get_version_sort_key(min_glibc)
    )


def describe_undefined_symbols(
    path: str, symbols: list[str], context: CheckContext, finding_type: type[Finding] = Finding
) -> Finding:
    """Return the finding for the binary `path`, with the most likely cause."""
    if releases := {s: r for s in symbols if (r := glibc_symbols.get_first_release(s))}:
        required_glibc = max(releases.values(), key=manylinux.get_version_sort_key)
        if not all(is_in_glibc(symbol, context) for symbol in releases):
            return Finding(
                cause="glibc-too-old",
                evidence=f"the artifact targets glibc {context.expectations.min_glibc}, and "
                f"{path} requires {format_truncated_list(releases)} of glibc {required_glibc}",
                fix="It contains code that was compiled for a newer glibc, such as a prebuilt "
                "static library. Compile that in this build, or increase toolchain.glibc.",
            )
    fix = "Add the source file or the library that defines them to the link"
    if any(name.startswith(("_ZN2at", "_ZNK2at", "_ZN3c10", "_ZNK3c10")) for name in symbols):
        fix = "These symbols are torch's: build against the variant's own torch, with its headers"
    if abi := next(filter(None, map(cxx_abi.get_symbol_abi, symbols)), None):
        fix += f", and check that it too has the {abi} ABI"
    fix += ". If the loading executable defines them, list them in verify.symbols."
    if any(name.startswith(("Py", "_Py")) for name in symbols):
        fix = (
            "The binary embeds Python. manylinux forbids a dependency on libpython, which many "
            "installations omit, so it was removed. Build an extension module with an entry "
            'point, or a conda package. package.exclude = ["libpython*"] retains the dependency, '
            "for users who have libpython on their library path."
        )
    evidence = f"{path} imports {format_truncated_list(symbols)}, which no library defines"
    return finding_type(cause="unresolved-symbol", evidence=evidence, fix=fix)
