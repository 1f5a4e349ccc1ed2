"""Create binaries with real compilers, and pack them without running a full build."""

import base64
import hashlib
import io
import itertools
import json
import subprocess
import tarfile
import zipfile
from functools import cache
from pathlib import Path

import pytest
import zstandard

from manybuild.binary import artifact
from manybuild.cache.directory import Cache
from manybuild.toolchain.environments import EnvironmentManager
from manybuild.toolchain.provision import provision_toolchain
from manybuild.util.files import write_script
from manybuild.verify import runner
from manybuild.verify.context import CheckContext
from manybuild.verify.library_resolver import LibraryResolver
from support.planning import plan_recipes

PLAIN_SOURCE = "int answer(void) { return 42; }"
MODULE_SOURCE = "void *PyInit_tiny(void) { return 0; }"
KERNEL_SOURCE = "__global__ void kernel(int *out) { *out = 1; }"
EXTENSION_FILE_NAME = "tiny.cpython-312-x86_64-linux-gnu.so"
WHEEL_TAGS = "cp312-cp312-manylinux_2_28_x86_64"


def make_recipe(settings=""):
    (recipe,) = plan_recipes(f'matrix.python = ["3.12"]\n{settings}').values()
    return recipe


@cache
def _get_toolchain(settings):
    return provision_toolchain(make_recipe(settings), EnvironmentManager(Cache.from_environment()))


def _to_bytes(source):
    if isinstance(source, Path):
        return source.read_bytes()
    return source.encode() if isinstance(source, str) else source


def create_tar_bytes(files, mode="w"):
    """Return a tar archive of `files`. A tuple value contains the target of a symlink."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        for name, source in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(source, tuple):
                member.type, member.linkname = tarfile.SYMTYPE, source[0]
                archive.addfile(member)
            else:
                member.size = len(content := _to_bytes(source))
                archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


class BinaryFactory:
    def __init__(self, directory):
        self._directory, self._counter = directory, itertools.count()

    def create_path(self, name):
        path = self._directory / f"made-{next(self._counter)}" / name
        path.parent.mkdir(parents=True)
        return path

    def write_file(self, name, content):
        (path := self.create_path(name)).write_bytes(_to_bytes(content))
        return path

    def compile_source(
        self, source=PLAIN_SOURCE, *options, name="libtiny.so", language="c", settings=""
    ):
        """Compile `source` into a shared library, or into an object file if `name` ends in .o."""
        compiler, output = _get_toolchain(settings).compiler, self.create_path(name)
        command = compiler.cc if language == "c" else compiler.cxx
        mode = ["-c"] if name.endswith(".o") else ["-shared", f"-Wl,-soname,{name}"]
        source = self.write_file(f"source.{'c' if language == 'c' else 'cpp'}", source)
        arguments = ["-fPIC", "-Wl,--no-as-needed", *mode, source, *options, "-o", output]
        subprocess.run([*command, *arguments], check=True)
        return output

    def compile_cxx(self, source, abi, *options, name="libtiny.so"):
        macro = f"-D_GLIBCXX_USE_CXX11_ABI={int(abi == 'cxx11')}"
        source = f"#include <string>\n{source}"
        return self.compile_source(source, macro, *options, name=name, language="c++")

    def get_cuda_library_directory(self, cuda="12.8"):
        return _get_toolchain(f'matrix.accel = ["cuda-{cuda}"]').cuda.lib_directory

    def compile_cuda(self, *options, cuda="12.8", name="kernel.o"):
        toolchain, output = (
            _get_toolchain(f'matrix.accel = ["cuda-{cuda}"]'),
            self.create_path(name),
        )
        write_script(
            host_compiler := self.create_path("g++"),
            f'exec {" ".join(toolchain.compiler.cxx)} "$@"',
        )
        mode = ["-c", "-Xcompiler=-fPIC"] if name.endswith(".o") else [f"-{output.suffix[1:]}"]
        command = [toolchain.cuda.bin_directory / "nvcc", "-ccbin", host_compiler, *mode, *options]
        subprocess.run(
            [*command, self.write_file("kernel.cu", KERNEL_SOURCE), "-o", output], check=True
        )
        return output

    def link_cuda_library(self, *options, cuda="12.8", name="libtiny.so"):
        runtime = self.get_cuda_library_directory(cuda) / "libcudart_static.a"
        kernel = self.compile_cuda(*options, cuda=cuda)
        return self.compile_source(
            "", kernel, runtime, "-ldl", "-lrt", "-pthread", name=name, language="c++"
        )

    def create_static_library(self, *objects):
        output = self.create_path("libtiny.a")
        subprocess.run(
            [_get_toolchain("").compiler.binutils["ar"], "rc", output, *objects], check=True
        )
        return output

    def create_zip(self, name, files):
        with zipfile.ZipFile(path := self.create_path(name), "w", zipfile.ZIP_DEFLATED) as archive:
            for member, source in files.items():
                archive.writestr(member, _to_bytes(source))
        return path

    def create_wheel(
        self, files, *, stem="tiny-1.0", tags=WHEEL_TAGS, requires=(), modifications=None
    ):
        """Create a wheel of `files`.

        `modifications` are files to add, replace or (with None) delete after RECORD is computed.
        """
        name, version = stem.split("-")
        headers = [
            f"Name: {name}",
            f"Version: {version}",
            *(f"Requires-Dist: {r}" for r in requires),
        ]
        files = files | {
            f"{stem}.dist-info/METADATA": "\n".join(["Metadata-Version: 2.1", *headers, ""]),
            f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tags}\n",
        }
        rows = [f"{stem}.dist-info/RECORD,,"]
        for member, content in ((member, _to_bytes(source)) for member, source in files.items()):
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode()
            rows.append(f"{member},sha256={digest.rstrip('=')},{len(content)}")
        files |= {f"{stem}.dist-info/RECORD": "\n".join(rows)} | (modifications or {})
        return self.create_zip(
            f"{stem}-{tags}.whl", {k: v for k, v in files.items() if v is not None}
        )

    def create_conda_package(
        self, files, *, build="h0_0", depends=(), suffix=".conda", modifications=None
    ):
        index = {"name": "tiny", "version": "1.0", "build": build, "subdir": "linux-64"}
        paths = [
            {"_path": name, "sha256": hashlib.sha256(_to_bytes(source)).hexdigest()}
            for name, source in files.items()
        ]
        info = {
            "info/index.json": json.dumps(index | {"depends": list(depends)}),
            "info/paths.json": json.dumps({"paths": paths}),
        }
        stem, files = f"tiny-1.0-{build}", files | (modifications or {})
        if suffix == ".tar.bz2":
            return self.write_file(stem + suffix, create_tar_bytes(info | files, "w:bz2"))
        parts = {f"info-{stem}.tar.zst": info, f"pkg-{stem}.tar.zst": files}
        compressed_parts = {
            name: zstandard.compress(create_tar_bytes(part)) for name, part in parts.items()
        }
        return self.create_zip(
            stem + suffix, {"metadata.json": '{"conda_pkg_format_version": 2}'} | compressed_parts
        )


@pytest.fixture
def binary_factory(tmp_path, toolchains):
    return BinaryFactory(tmp_path)


@pytest.fixture
def archive_factory(tmp_path):
    """A factory without toolchains, for tests that compile nothing."""
    return BinaryFactory(tmp_path)


def verify_artifact(path, settings=None, environment_root=None):
    """Verify `path` against its name, or against the variant that `settings` describe."""
    contents = artifact.read_artifact(path, with_symbols=True, with_digests=True)
    context = CheckContext(contents, None if settings is None else make_recipe(settings))
    linking_check = runner.make_linking_check(
        LibraryResolver(environment_root) if environment_root else None
    )
    return runner.run_checks(context, [*runner.STANDALONE_CHECKS, linking_check])


def list_finding_causes(path, settings=None, environment_root=None):
    findings = verify_artifact(path, settings, environment_root).findings
    assert all(finding.fix for finding in findings)
    return [finding.cause for finding in findings]
