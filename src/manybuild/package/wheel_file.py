"""Unpack, rename and pack a wheel."""

import base64
import csv
import hashlib
import io
import os
import re
import shutil
import time
import zipfile
from email.parser import BytesHeaderParser
from pathlib import Path

from packaging.requirements import Requirement
from packaging.tags import compatible_tags, cpython_tags
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from manybuild.compat.python_version import PythonVersion
from manybuild.errors import ManybuildError, create_diagnosed_error
from manybuild.package.deflate import open_zip_member
from manybuild.package.naming import rename_requirement

STABLE_ABIS = ("abi3", "abi3t")
_MIN_ZIP_TIMESTAMP = 315532800
_PYTHON_MINOR_VERSIONS = range(8, 21)  # Includes future releases, which a py3 or abi3 tag supports.
_FIRST_FREE_THREADED_MINOR = 13


def is_wheel_compatible(file_name: str, python: str) -> bool:
    """Return whether the tags of `file_name` support CPython `python`. False for a non-wheel."""
    if not file_name.endswith(".whl"):
        return False
    version = PythonVersion.parse(python)
    supported_tags = [
        *cpython_tags(version.version_info, [version.abi_tag], ["any"]),
        *compatible_tags(version.version_info, version.interpreter_tag, ["any"]),
    ]
    wheel_tags = {(tag.interpreter, tag.abi) for tag in parse_wheel_filename(file_name)[3]}
    return any((tag.interpreter, tag.abi) in wheel_tags for tag in supported_tags)


def read_wheel_metadata(wheel: Path) -> bytes:
    with zipfile.ZipFile(wheel) as archive:
        name = next(n for n in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", n))
        return archive.read(name)


def read_wheel_requirements(wheel: Path) -> list[str]:
    return BytesHeaderParser().parsebytes(read_wheel_metadata(wheel)).get_all("Requires-Dist", [])


class UnpackedWheel:
    def __init__(self, wheel: Path, directory: Path) -> None:
        try:
            parse_wheel_filename(wheel.name)
            with zipfile.ZipFile(wheel) as archive:
                checksums: dict[str, int] = {}
                for member in archive.infolist():
                    if checksums.setdefault(member.filename, member.CRC) != member.CRC:
                        raise create_diagnosed_error(
                            "file-collision",
                            f"the backend's wheel has two different files named {member.filename}",
                            "Install one of them under another name.",
                        )
                    path = Path(archive.extract(member, directory))
                    if member.external_attr >> 16 & 0o100:
                        path.chmod(0o755)
            self._load_metadata(directory, wheel.stem.split("-", 2)[2])
        except (zipfile.BadZipFile, ValueError, FileNotFoundError) as error:
            raise ManybuildError(f"the backend's {wheel.name} is not a wheel", str(error)) from None

    def _load_metadata(self, directory: Path, tags: str) -> UnpackedWheel:
        self.directory = directory
        *self._build_tags, self.python_tag, self.abi_tag, self.platform_tag = tags.split("-")
        (self.dist_info,) = directory.glob("*.dist-info")
        header_text, *body = re.split(
            r"\r?\n\r?\n", os.fsdecode((self.dist_info / "METADATA").read_bytes()), maxsplit=1
        )
        self._headers = re.split(r"\r?\n(?![ \t])", header_text.rstrip("\r\n"))
        self._body = "".join(body)
        self.name, self.version = self.get_header("Name"), str(Version(self.get_header("Version")))
        return self

    @classmethod
    def from_directory(cls, directory: Path, name: str, version: str, tags: str) -> UnpackedWheel:
        """Create a wheel from the files in `directory`."""
        dist_info = directory / f"{name}-{version}.dist-info"
        dist_info.mkdir()
        (dist_info / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        )
        (dist_info / "WHEEL").write_text(
            f"Wheel-Version: 1.0\nGenerator: manybuild\nRoot-Is-Purelib: false\nTag: {tags}\n"
        )
        return cls.__new__(cls)._load_metadata(directory, tags)

    def copy_to(self, directory: Path) -> UnpackedWheel:
        shutil.copytree(self.directory, directory, symlinks=True)
        return type(self).__new__(type(self))._load_metadata(directory, self._tags)

    @property
    def data_directory(self) -> Path:
        return self.dist_info.with_suffix(".data")

    @property
    def file_name_prefix(self) -> str:
        """The project's name, normalised as in the wheel's file name."""
        return canonicalize_name(self.name).replace("-", "_")

    def list_python_versions(self) -> list[str]:
        """Return the CPython versions that the tags support, such as 3.13 and 3.13t."""
        versions = [f"3.{minor}" for minor in _PYTHON_MINOR_VERSIONS]
        versions += [f"3.{m}t" for m in _PYTHON_MINOR_VERSIONS if m >= _FIRST_FREE_THREADED_MINOR]
        return [
            python
            for python in versions
            if is_wheel_compatible(f"{self._stem}-{self._tags}.whl", python)
        ]

    @property
    def supports_multiple_pythons(self) -> bool:
        return not {"none", *STABLE_ABIS}.isdisjoint(self.abi_tag.split("."))

    @property
    def _tags(self) -> str:
        return "-".join([*self._build_tags, self.python_tag, self.abi_tag, self.platform_tag])

    def get_headers(self, name: str) -> list[str]:
        fields = (header.partition(":") for header in self._headers)
        return [value.strip() for key, _, value in fields if key.lower() == name.lower()]

    def get_header(self, name: str) -> str:
        return next(iter(self.get_headers(name)), "")

    def list_files(self) -> list[Path]:
        """Return the wheel's files, with .dist-info last as the specification recommends."""
        paths = (path for path in self.directory.rglob("*") if path.is_file())
        return sorted(paths, key=lambda path: (path.is_relative_to(self.dist_info), path))

    @property
    def _stem(self) -> str:
        return f"{self.file_name_prefix}-{self.version}"

    def set_header(self, name: str, value: str) -> None:
        keys = [header.partition(":")[0].lower() for header in self._headers]
        index = keys.index(name.lower()) if name.lower() in keys else len(keys)
        self._headers[index : index + 1] = [f"{name}: {' '.join(value.split())}"]

    def set_description(self, summary: str, description: str) -> None:
        if summary:
            self.set_header("Summary", summary)
        if description:
            self._body = f"{description.strip()}\n\n{self._body}"

    def save_metadata(self) -> None:
        text = (
            "\n".join([*self._headers, "", self._body])
            if self._body
            else "\n".join([*self._headers, ""])
        )
        (self.dist_info / "METADATA").write_bytes(os.fsencode(text))

    def get_site_packages_directory(self, path: Path) -> Path:
        """Return the directory that is installed as site-packages, for the wheel's file `path`."""
        data_directory = self.data_directory
        return next(
            (
                data_directory / n
                for n in ("platlib", "purelib")
                if path.is_relative_to(data_directory / n)
            ),
            self.directory,
        )

    def add_requirement(self, requirement: str) -> None:
        """Add `requirement`, replacing any unconditional requirement on the same package."""
        name = canonicalize_name(Requirement(requirement).name)

        def should_keep(header: str) -> bool:
            if not header.lower().startswith("requires-dist:"):
                return True
            existing_requirement = Requirement(header.partition(":")[2])
            return canonicalize_name(existing_requirement.name) != name or "extra" in str(
                existing_requirement.marker
            )

        self._headers = [*filter(should_keep, self._headers), f"Requires-Dist: {requirement}"]

    def set_platform(self, platform: str) -> None:
        self.platform_tag = platform
        path = self.dist_info / "WHEEL"
        lines = (
            re.sub(r"^(Tag: .*-).*", rf"\g<1>{platform}", line)
            for line in path.read_text().splitlines()
        )
        path.write_text("\n".join(dict.fromkeys(lines)) + "\n")

    def set_root_to_platlib(self) -> None:
        path = self.dist_info / "WHEEL"
        path.write_text(re.sub(r"(?im)^(Root-Is-Purelib:).*", r"\1 false", path.read_text()))

    def set_name_and_version(self, name: str, version: str) -> None:
        for index, (key, _, value) in enumerate(header.partition(":") for header in self._headers):
            if name != self.name and key.lower() == "requires-dist":  # As lib[a] in an extra.
                self._headers[index] = (
                    f"{key}: {rename_requirement(value.strip(), self.name, name)}"
                )
        self.name, self.version = name, version
        self.set_header("Name", name)
        self.set_header("Version", version)
        if (data_directory := self.data_directory).exists():
            data_directory.rename(self.directory / f"{self._stem}.data")
        self.dist_info = self.dist_info.rename(self.directory / f"{self._stem}.dist-info")

    def write_wheel(self, directory: Path, epoch: int, *, core_count: int) -> Path:
        """Write the wheel to `directory` and return its path.

        A `core_count` of 0 disables compression.
        """
        self.save_metadata()
        record = self.dist_info / "RECORD"
        record.unlink(missing_ok=True)
        rows = []
        for path in self.list_files():
            with path.open("rb") as file:
                sha256 = base64.urlsafe_b64encode(hashlib.file_digest(file, "sha256").digest())
            size = path.stat().st_size
            rows.append(
                [path.relative_to(self.directory), f"sha256={sha256.decode().rstrip('=')}", size]
            )
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            [*rows, [record.relative_to(self.directory), "", ""]]
        )
        record.write_text(text.getvalue(), encoding="utf-8")

        directory.mkdir(parents=True, exist_ok=True)
        wheel = directory / f"{self._stem}-{self._tags}.whl"
        with zipfile.ZipFile(wheel, "w") as archive:
            for path in self.list_files():
                member = zipfile.ZipInfo.from_file(path, path.relative_to(self.directory))
                member.date_time = time.gmtime(max(epoch, _MIN_ZIP_TIMESTAMP))[:6]
                member.external_attr = (0o100755 if path.stat().st_mode & 0o100 else 0o100644) << 16
                with (
                    path.open("rb") as source,
                    open_zip_member(archive, member, core_count) as target,
                ):
                    shutil.copyfileobj(source, target, 1 << 20)
        return wheel
