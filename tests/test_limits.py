import gzip
import io
import os
import tarfile
import zipfile
from pathlib import Path

import pytest
from support.projects import run_manybuild


def format_axes_config(*sizes):
    values = ([f"v{n}" for n in range(size)] for size in sizes)
    return "\n".join(f"matrix.axis{n} = {axis_values}" for n, axis_values in enumerate(values))


def test_ten_thousand_variants_are_planned(project):
    assert len(project.write_config(format_axes_config(100, 100)).run_plan()["variants"]) == 10_000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(format_axes_config(*[100] * 9), "the limit is 20,000", id="variants"),
        pytest.param("[[rule]]\n" * 1001, "the limit is 1,000", id="rules"),
        pytest.param("a = " + "[" * 100_000, "nested too deeply", id="nesting"),
        pytest.param("a = " + "9" * 100_000, "not valid TOML", id="number"),
    ],
)
def test_config_exceeding_limit_is_rejected(project, text, message):
    result = project.write_config(text).run_command("plan")
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


def test_unbounded_config_is_rejected(project):
    result = project.run_command("plan", "--config", "/dev/zero")
    assert (result.returncode, "limit of 1 MiB" in result.stderr) == (2, True)


def assert_archive_rejected(archive, reason):
    result = run_manybuild("plan", archive)
    assert (result.returncode, reason in result.stderr) == (2, True), result.stderr
    assert not list(Path(os.environ["MANYBUILD_CACHE"]).glob("sources/*/*"))


def test_decompression_bomb_rejected_before_extraction(tmp_path):
    member = tarfile.TarInfo("tiny-1.0/zeros")
    member.size = 1 << 20
    # Each member is harmless alone, and gzip streams may follow one another.
    compressed_member = gzip.compress(member.tobuf() + bytes(member.size))
    (tmp_path / "tiny-1.0.tar.gz").write_bytes(compressed_member * 1000)
    assert_archive_rejected(tmp_path / "tiny-1.0.tar.gz", "decompressed size exceeds")

    with zipfile.ZipFile(tmp_path / "tiny-1.0.zip", "w", zipfile.ZIP_DEFLATED) as zip_archive:
        zip_archive.writestr("zeros", bytes(1 << 20))
        zip_archive.filelist *= 1000
    assert_archive_rejected(tmp_path / "tiny-1.0.zip", "decompressed size exceeds")


def test_truncated_sdist_is_rejected(tmp_path):
    with tarfile.open(path := tmp_path / "tiny-1.0.tar", "w") as tar:
        for name in ("setup.py", "core.c"):
            tar.addfile(tarfile.TarInfo(name), io.BytesIO())
    path.write_bytes(path.read_bytes()[:700])
    assert_archive_rejected(path, "not a valid archive")
