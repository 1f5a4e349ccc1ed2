"""Check torch.toml against the wheels on PyPI and on the PyTorch index."""

import re

from packaging.version import Version

from .packages import Wheel, extract_group, fetch_page, list_wheels
from .report import CheckReport, Table, TableEntry

INDEX_URL = "https://download.pytorch.org/whl"
KEY_PREFIXES = {"x86_64": "", "aarch64": "aarch64-"}
VERSION_FILE_PATTERN = r"^torch/version\.py$"
CMAKE_CONFIG_PATTERN = r"^torch/share/cmake/Torch/TorchConfig\.cmake$"
CPP_EXTENSION_PATTERN = r"^torch/utils/cpp_extension\.py$"


def check_torch_table(table: Table, report: CheckReport) -> None:
    pypi_wheels = list_wheels("torch")
    report.check_new_releases(
        "torch", table, (wheel.version.public for wheel in pypi_wheels), "PyPI"
    )
    for release, entry in table.items():
        for arch in KEY_PREFIXES:
            with report.catch_fetch_errors(f"torch {release} {arch}"):
                _check_pypi(
                    release, arch, entry, _select_wheels(pypi_wheels, release, arch), report
                )
    with report.catch_fetch_errors(f"torch flavours that only {INDEX_URL} serves"):
        _check_index(table, report)


def _select_wheels(candidates: list[Wheel], release: str, arch: str) -> list[Wheel]:
    return [wheel for wheel in candidates if (wheel.version.public, wheel.arch) == (release, arch)]


def _check_pypi(
    release: str, arch: str, entry: TableEntry, release_wheels: list[Wheel], report: CheckReport
) -> None:
    def compare_key(key: str, table_value: object, actual: object) -> None:
        report.compare_values(f"torch {release} {key}", table_value, actual, "PyPI")

    if not release_wheels:
        report.add_unchecked(f"torch {release} {arch}", "PyPI has no such wheel")
        return
    prefix = KEY_PREFIXES[arch]
    accelerator, abi = _read_accelerator_and_abi(release_wheels[0])
    compare_key(f"{prefix}pypi", entry[f"{prefix}pypi"], accelerator)
    compare_key(f"{prefix}builds {accelerator}", entry[f"{prefix}builds"].get(accelerator), abi)
    if arch == "x86_64":
        pypi_pythons = set(entry["python"]) - set(entry.get("index-only-python", ()))
        compare_key("python", pypi_pythons, {wheel.python for wheel in release_wheels})
        cpp_extension_text = release_wheels[0].read_files(CPP_EXTENSION_PATTERN)[0].decode()
        standard = extract_group(
            r"common_cflags \+ \['-fPIC', '-std=c\+\+(\d+)'\]", cpp_extension_text
        )
        compare_key("cxx-standard", entry["cxx-standard"], int(standard))
        archs = extract_group(r"supported_arches = \[([^]]*)\]", cpp_extension_text)
        compare_key("gpu-archs", set(entry["gpu-archs"]), set(re.findall(r"\d+\.\d[a-z]?", archs)))


def _read_accelerator_and_abi(wheel: Wheel) -> tuple[str, str]:
    """Return the accelerator (CPU or CUDA) and the C++ ABI of `wheel`."""
    version, config = (
        data.decode() for data in wheel.read_files(VERSION_FILE_PATTERN, CMAKE_CONFIG_PATTERN)
    )
    cuda = re.search(r"""(?m)^cuda\b.*= ['"]([\d.]+)['"]""", version)
    # From 2.8 on the file sets no ABI, which leaves the compiler's default.
    abi = "pre-cxx11" if "_GLIBCXX_USE_CXX11_ABI=0" in config else "cxx11"
    return f"cuda-{cuda[1]}" if cuda else "cpu", abi


def _get_index_directory(accelerator: str) -> str:
    kind, _, version = accelerator.partition("-")
    return "cu" + version.replace(".", "") if kind == "cuda" else kind + version


def _parse_index_directory(directory: str) -> str:
    if directory.startswith("cu"):
        return f"cuda-{directory[2:-1]}.{directory[-1]}"
    return directory.replace("rocm", "rocm-")


def _check_index(table: Table, report: CheckReport) -> None:
    directories = {
        _get_index_directory(accelerator)
        for entry in table.values()
        for accelerator in entry["builds"]
    }
    # The index's top-level torch page links to wheels in each accelerator's directory.
    directories.update(re.findall(r"/(cu\d+|rocm[\d.]+)/torch-", fetch_page(f"{INDEX_URL}/torch/")))
    for directory in sorted(directories):
        with report.catch_fetch_errors(f"torch {_parse_index_directory(directory)}"):
            index_wheels = [
                wheel
                for wheel in list_wheels("torch", f"{INDEX_URL}/{directory}")
                if _matches_directory(wheel, directory)
            ]
            for release, entry in table.items():
                for arch, prefix in KEY_PREFIXES.items():
                    subject = f"torch {release} {prefix}builds {_parse_index_directory(directory)}"
                    table_value = entry[f"{prefix}builds"].get(_parse_index_directory(directory))
                    release_wheels = _select_wheels(index_wheels, release, arch)
                    if (
                        release_wheels
                        and arch == "x86_64"
                        and _parse_index_directory(directory) == entry["pypi"]
                    ):
                        _check_index_pythons(release, entry, release_wheels, report)
                    if table_value:
                        with report.catch_fetch_errors(subject):
                            abi = (
                                _read_accelerator_and_abi(release_wheels[0])[1]
                                if release_wheels
                                else "no such build"
                            )
                            report.compare_values(subject, table_value, abi, INDEX_URL)
                    elif release_wheels:
                        report.add_unlisted(subject, INDEX_URL)


def _check_index_pythons(
    release: str, entry: TableEntry, builds: list[Wheel], report: CheckReport
) -> None:
    """Compare `python` with the index's `builds` of the flavour that PyPI also serves."""
    index_pythons = {wheel.python for wheel in builds}
    if expected := set(entry.get("index-only-python", ())):
        subject = f"torch {release} index-only-python"
        report.compare_values(subject, expected, expected & index_pythons, INDEX_URL)
    for python in sorted(index_pythons - set(entry["python"])):
        report.add_unlisted(f"torch {release} python {python}", INDEX_URL)


def _matches_directory(wheel: Wheel, directory: str) -> bool:
    """Return whether `wheel` is built for the accelerator of the index `directory`.

    Before 2.6, aarch64 wheels had no local version label.
    """
    if wheel.version.local is None:
        return wheel.version < Version("2.6") and directory in ("cpu", "cu124")
    return wheel.version.local == directory
