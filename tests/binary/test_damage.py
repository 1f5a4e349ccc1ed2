"""For any input, the readers quickly return a result or raise a ManybuildError."""

import gzip
import io
import struct
import tarfile
import time
import zipfile

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from support.binary_factory import create_tar_bytes, verify_artifact
from support.projects import run_manybuild

from manybuild.binary import artifact, cxx_abi
from manybuild.errors import ManybuildError
from manybuild.verify import compatibility

TEXT_FILES = {"top/a.txt": "some text " * 100, "top/b.txt": bytes(range(256)) * 4}
BOUNDARY_VALUES = [b"\0", b"\xff", b"\0" * 8, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\1\0\0\0"]


def get_read_error(path):
    start_time = time.process_time()
    with pytest.raises(ManybuildError) as exc_info:
        artifact.read_artifact(path)
    assert time.process_time() - start_time < 1
    assert [finding.cause for finding in exc_info.value.findings] == ["artifact-unreadable"]
    return str(exc_info.value)


def create_archives(archive_factory):
    return [
        archive_factory.create_wheel(TEXT_FILES),
        archive_factory.create_conda_package(TEXT_FILES),
        archive_factory.create_conda_package(TEXT_FILES, suffix=".tar.bz2"),
        archive_factory.write_file("a.tar.zst", zstandard.compress(create_tar_bytes(TEXT_FILES))),
        *(
            archive_factory.write_file(f"a.tar.{mode}", create_tar_bytes(TEXT_FILES, f"w:{mode}"))
            for mode in ("gz", "xz")
        ),
    ]


def assert_survives_corruption(path, example_count, regions=None):
    """Fuzz the file at `path`. `regions` are the byte ranges to mutate; the default is all."""
    original_bytes = path.read_bytes()
    offsets = st.one_of(
        st.integers(start, end - 1) for start, end in regions or [(0, len(original_bytes))]
    )
    edits = st.tuples(offsets, st.sampled_from(BOUNDARY_VALUES) | st.binary(min_size=1, max_size=8))
    outcomes = set()

    @settings(max_examples=example_count)
    @given(st.lists(edits, max_size=4), st.none() | offsets)
    def check_mutation(edits, truncated_length):
        corrupted_bytes = bytearray(original_bytes)
        for offset, replacement in edits:
            corrupted_bytes[offset : offset + len(replacement)] = replacement
        path.write_bytes(corrupted_bytes[:truncated_length])
        start_time = time.process_time()
        try:
            compatibility.analyze_compatibility(artifact.read_artifact(path))
            verify_artifact(path)
            outcomes.add("read")
        except ManybuildError:
            outcomes.add("rejected")
        assert time.process_time() - start_time < 1

    check_mutation()
    assert outcomes == {"read", "rejected"}


@pytest.mark.parametrize("archive_index", range(6))
def test_corrupted_archives(archive_factory, archive_index):
    assert_survives_corruption(create_archives(archive_factory)[archive_index], 80)


def test_corrupted_binaries(binary_factory):
    library = binary_factory.compile_cxx("std::string f(std::string s) { return s + s; }", "cxx11")
    content = library.read_bytes()
    (section_table_offset,) = struct.unpack_from("<Q", content, 40)
    soname_offset = content.index(struct.pack("<Q", 14), 0x2000)
    regions = [
        (0, 64),
        (64, 3000),
        (soname_offset - 64, soname_offset + 400),
        (section_table_offset, len(content)),
    ]
    assert_survives_corruption(library, 400, regions)
    assert_survives_corruption(
        binary_factory.create_static_library(binary_factory.compile_source(name="a.o")), 150
    )
    for cuda in ("12.4", "13.0"):
        fatbin = binary_factory.compile_cuda(
            "-arch=sm_80", "-Xfatbin=-compress-all", cuda=cuda, name="a.fatbin"
        )
        assert_survives_corruption(fatbin, 200, [(0, 96), (0, fatbin.stat().st_size)])
    assert_survives_corruption(
        binary_factory.compile_cuda("-arch=sm_90", cuda="13.0", name="a.cubin"), 100
    )


@pytest.mark.parametrize("version", [None, 1, 2, 3])
def test_corrupted_offload_bundles(archive_factory, version):
    target = b"hipv4-amdgcn-amd-amdhsa--gfx90a:xnack-"
    bundle = b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<4Q", 1, 96, 32, len(target)) + target
    bundle = bundle.ljust(128, b"\1")
    if version:
        compressed_bundle = zstandard.compress(bundle)
        sizes = {
            1: ("<I", 128),
            2: ("<II", len(compressed_bundle) + 24, 128),
            3: ("<QQ", len(compressed_bundle) + 32, 128),
        }
        header = b"CCOB" + struct.pack("<HH", version, 1) + struct.pack(*sizes[version]) + bytes(8)
        bundle = header + compressed_bundle
    path = archive_factory.write_file("a.hipfb", bundle * 2)
    assert artifact.read_artifact(path).gpu_archs == ["gfx90a"]
    assert_survives_corruption(path, 100)


@given(
    st.from_regex(r"[A-Za-z_]\w{0,8}(Ss|Sb|St4listI)\w{0,4}", fullmatch=True).filter(str.isascii)
)
def test_identifier_not_mistaken_for_pre_cxx11_string(name):
    assert cxx_abi.get_symbol_abi(f"_ZN2ns{len(name)}{name}Ei") is None
    assert cxx_abi.get_symbol_abi(f"_ZN2ns{len(name)}{name}ERKSs") == "pre-cxx11"


def test_truncated_archive_rejected(archive_factory):
    for path in create_archives(archive_factory):
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
        assert "is corrupted" in get_read_error(path)
    truncated_at_header = create_tar_bytes(TEXT_FILES)[:1536]
    assert "is corrupted" in get_read_error(
        archive_factory.write_file("a.tar", truncated_at_header)
    )


def test_truncated_library_error_names_member(binary_factory):
    library = binary_factory.compile_source().read_bytes()
    assert "in lib/a.so, a segment is out of bounds" in get_read_error(
        binary_factory.create_wheel({"lib/a.so": library[:5000]})
    )


@pytest.mark.parametrize("name", ["../evil", "a/../../evil", "/etc/evil", "..\\evil", "C:/evil"])
def test_path_traversal_rejected(archive_factory, name):
    for path in (
        archive_factory.create_zip("a.zip", {name: "x"}),
        archive_factory.write_file("a.tar", create_tar_bytes({name: "x"})),
    ):
        assert "is outside the archive root" in get_read_error(path)


@pytest.mark.parametrize("target", ["/etc/passwd", "../../elsewhere"])
def test_symlink_escape_rejected(archive_factory, target):
    assert "points outside the archive root" in get_read_error(
        archive_factory.write_file("a.tar", create_tar_bytes({"top/link": (target,)}))
    )


def test_decompression_bomb_rejected(archive_factory):
    with zipfile.ZipFile(
        overlapping_zip := archive_factory.create_path("a.zip"), "w", zipfile.ZIP_DEFLATED
    ) as archive:
        archive.writestr("zeros", bytes(1 << 20))
        archive.filelist *= 1000  # Each entry points at the same bytes.
    assert "decompressed size exceeds" in get_read_error(overlapping_zip)

    with zipfile.ZipFile(
        wrong_size_zip := archive_factory.create_path("a.zip"), "w", zipfile.ZIP_DEFLATED
    ) as archive:
        archive.writestr("zeros", bytes(1 << 23))
        archive.filelist[0].file_size = 10
    assert "does not match its size" in get_read_error(wrong_size_zip)

    for kind, message in [
        (tarfile.REGTYPE, "decompressed size exceeds"),
        (tarfile.XHDTYPE, "exceeds 1,048,576 bytes"),
    ]:
        header = tarfile.TarInfo("zeros")
        header.type, header.size = kind, 1 << 32
        with gzip.open(buffer := io.BytesIO(), "wb") as stream:
            stream.write(header.tobuf() + bytes(1 << 20))
        assert message in get_read_error(archive_factory.write_file("a.tar.gz", buffer.getvalue()))


def test_cli_reports_invalid_artifact_without_traceback(archive_factory):
    invalid_wheel = archive_factory.write_file(
        "tiny-1.0-py3-none-any.whl", "<html>Not found</html>"
    )
    result = run_manybuild("inspect", invalid_wheel)
    assert (result.returncode, result.stdout) == (1, "")
    assert (
        result.stderr
        == f"error: {invalid_wheel.name} is not a wheel, conda package, archive or ELF binary\n"
    )
    assert "artifact-unreadable" in run_manybuild("verify", invalid_wheel).stdout
    assert run_manybuild("verify", invalid_wheel.with_name("absent.whl")).returncode == 2
