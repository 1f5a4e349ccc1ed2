import gzip
import io
import random
import zipfile
import zlib

import pytest

from manybuild.package import deflate, tarball
from manybuild.package.deflate import ParallelDeflater
from manybuild.package.wheel_file import UnpackedWheel

MIB = 1 << 20


def generate_repetitive_data(size):
    """Return `size` bytes with back-references that cross chunk boundaries."""
    return (random.Random(0).randbytes(30_000) * (size // 30_000 + 1))[:size]


@pytest.mark.parametrize("size", [0, 1, MIB - 1, MIB, MIB + 1, 7 * MIB])
def test_output_is_deterministic_and_as_small_as_zlib(size):
    data, streams = generate_repetitive_data(size), set()
    for thread_count, write_size in [(1, 10_240), (3, 3 * MIB + 1)]:
        deflater = ParallelDeflater(thread_count)
        parts = [
            deflater.compress(data[offset : offset + write_size])
            for offset in range(0, size, write_size)
        ]
        streams.add(b"".join([*parts, deflater.flush()]))
    (stream,) = streams
    assert zlib.decompress(stream, -zlib.MAX_WBITS) == data
    assert len(stream) <= 1.01 * len(zlib.compress(data))


def test_wheel_and_tarball_use_parallel_deflate(tmp_path):
    """A canary: it fails on a Python whose zipfile is unknown, or ignores the patch."""
    (root := tmp_path / "root").mkdir()
    (root / "large.so").write_bytes(data := generate_repetitive_data(3 * MIB))

    def compress_serially(content):
        deflater = ParallelDeflater(1)
        return deflater.compress(content) + deflater.flush()

    tarball_bytes = tarball.write_tar_gz(
        tmp_path / "a.tar.gz", root, "a", 0, core_count=2
    ).read_bytes()
    assert compress_serially(gzip.decompress(tarball_bytes)) in tarball_bytes
    wheel = UnpackedWheel.from_directory(root, "a", "1", "py3-none-any").write_wheel(
        tmp_path, 0, core_count=2
    )
    assert compress_serially(data) in wheel.read_bytes()
    with zipfile.ZipFile(wheel) as archive:
        assert archive.read("large.so") == data


@pytest.mark.parametrize("size", [0, 1000])
def test_gzip_writer_matches_the_standard_library(size):
    data, file = generate_repetitive_data(size), io.BytesIO()
    with deflate.ParallelGzipWriter(file, 2) as stream:
        stream.write(data)
    assert file.getvalue() == gzip.compress(data, 6, mtime=0)


def test_unknown_zipfile_version_is_not_patched(tmp_path, monkeypatch):
    monkeypatch.setattr(deflate, "_PATCHABLE_ZIPFILE_VERSIONS", set())
    (root := tmp_path / "root").mkdir()
    (root / "large.so").write_bytes(data := generate_repetitive_data(3 * MIB))
    unpacked_wheel = UnpackedWheel.from_directory(root, "a", "1", "py3-none-any")
    wheel = unpacked_wheel.write_wheel(tmp_path, 0, core_count=2)
    assert zlib.compress(data, wbits=-zlib.MAX_WBITS) in wheel.read_bytes()
