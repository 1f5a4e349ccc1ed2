"""License texts of bundled libraries, from each kind of package manager."""

import shutil
import subprocess
from pathlib import Path

import pytest
from support.binary_factory import _get_toolchain

from manybuild.binary import artifact
from manybuild.package import licenses, sbom


def write_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def test_conda_license_texts_found_in_prefix(toolchains):
    toolchain = _get_toolchain("")
    library_directory = toolchain.compiler.runtime_directories[0]
    for name in ("libgomp.so.1", "libzstd.so.1"):
        texts = licenses.find_license_texts((library_directory / name).resolve(), toolchain)
        assert texts
        assert all(path.is_relative_to(library_directory.parent) for path in texts.values())


@pytest.mark.parametrize(
    ("library", "license_path"),
    [
        ("cuda/targets/x86_64-linux/lib/libcudart.so.12", "cuda/EULA.txt"),
        ("rocm/lib/librocblas.so.4", "rocm/share/doc/rocblas/LICENSE.md"),
        ("build/_deps/fmt-build/lib/libfmt.so.11", "build/_deps/fmt-src/LICENSE"),
        ("site-packages/blas/lib/libblas.so.3", "site-packages/blas-1.dist-info/licenses/LICENSE"),
    ],
)
def test_license_texts_outside_conda(toolchains, tmp_path, library, license_path):
    write_files(tmp_path, [library, license_path, "site-packages/blas-1.dist-info/METADATA"])
    record = "blas/lib/libblas.so.3,,\nblas-1.dist-info/licenses/LICENSE,,\n"
    (tmp_path / "site-packages/blas-1.dist-info/RECORD").write_text(record)
    texts = licenses.find_license_texts(tmp_path / library, _get_toolchain(""))
    assert list(texts.values()) == [tmp_path / license_path]


def test_license_of_a_deeply_nested_vendored_library(tmp_path, toolchains):
    library = tmp_path / "third_party/dep/prebuilt/linux/x86_64/lib/libdep.so"
    library.parent.mkdir(parents=True)
    (tmp_path / "LICENSE").write_text("The project's own terms")
    assert not licenses.find_license_texts(library, _get_toolchain(""), tmp_path)
    (expected := tmp_path / "third_party/dep/LICENSE").write_text("Terms")
    assert licenses.find_license_texts(library, _get_toolchain(""), tmp_path) == {
        "LICENSE": expected
    }


@pytest.mark.skipif(not shutil.which("dpkg-query"), reason="needs Debian's package database")
def test_debian_package_license_texts(toolchains):
    files = subprocess.check_output(["dpkg-query", "--listfiles", "libgcc-s1"], text=True).split()
    library = next(Path(name) for name in files if name.endswith("/libgcc_s.so.1"))
    assert {"copyright", "GPL"} <= licenses.find_license_texts(
        library.resolve(), _get_toolchain("")
    ).keys()


def test_a_library_without_a_text_fails_until_the_project_supplies_one(
    project_with_toolchains, binary_factory
):
    vendor_library = binary_factory.compile_source(name="libvendor.so.1")
    settings = f"""
        toolchain.packages = ["libsqlite"]
        package = {{ name = "tiny", version = "1", outputs = ["wheel"] }}
        build.command = '''
            $CC -shared -xc /dev/null -Wl,-soname,libown.so -o "$TMPDIR/libown.so"
            mkdir "$MANYBUILD_PREFIX/lib"
            $CC -shared -Wl,--no-as-needed,-rpath,{vendor_library.parent},-rpath,"$TMPDIR" \
                {vendor_library} "$TMPDIR/libown.so" -lsqlite3 -o "$MANYBUILD_PREFIX/lib/libtiny.so"
        '''
    """
    (project_with_toolchains.directory / "pyproject.toml").unlink()
    (finding,) = project_with_toolchains.write_files(
        {"manybuild.toml": settings}
    ).build_single_variant(status=1)["findings"]
    assert finding["cause"] == "licence-missing"
    assert "the bundled libvendor.so.1\n" in finding["evidence"] + "\n"
    assert "licenses/bundled/libvendor/LICENSE" in finding["fix"]

    variant = project_with_toolchains.write_files(
        {"licenses/bundled/libvendor/LICENSE": "Terms"}
    ).build_single_variant()
    libraries = sbom.list_bundled_libraries(artifact.read_artifact(variant.wheel))
    assert [library.name for library in libraries if not library.has_license_text] == ["libown.so"]
    assert [finding["cause"] for finding in variant["findings"]] == ["licence-missing"]
    assert any(name.endswith("bundled/libsqlite/NOTICE") for name in variant.read_wheel_members())
