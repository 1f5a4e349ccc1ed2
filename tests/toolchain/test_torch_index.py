"""Which packages come from torch's index, with both indexes on loopback."""

import hashlib
import sys
import zipfile
from pathlib import Path

import pytest
from msgspec import structs
from support.faults import start_faulty_server

from manybuild.errors import ManybuildError
from manybuild.toolchain import uv
from manybuild.toolchain.requests import PythonRequest


def add_wheel(index, name, version, *requirements):
    """Add a wheel whose module holds the name of `index`."""
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requirements]
    (path := index / name / f"{stem}-py3-none-any.whl").parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.origin", index.name)
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(metadata))
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")
    return f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}"


def test_only_the_packages_of_torch_come_from_its_index(tmp_path, monkeypatch):
    pypi, pytorch = tmp_path / "served/pypi", tmp_path / "served/pytorch"
    dependencies = ("filelock", "pytorch-triton-rocm==3", "triton==3", "nvidia-nccl-cu12==2")
    add_wheel(pytorch, "torch", "2.9.1+cpu", *dependencies)
    for name, version in {"pytorch-triton-rocm": "3", "nvidia-nccl-cu12": "2"}.items():
        add_wheel(pytorch, name, version)
    locked_hash = add_wheel(pytorch, "filelock", "9")
    add_wheel(pytorch, "setuptools", "99")
    for name in ("filelock", "setuptools", "triton", "pytorch-triton-rocm"):
        add_wheel(pypi, name, "3")
    add_wheel(pypi, "torch", "3")
    python, downloads_directory = Path(sys.executable), tmp_path / "downloads"

    def install_and_get_origins(directory, pins):
        uv.create_venv(directory, python, request, pins, downloads_directory)
        return {path.stem: path.read_text() for path in directory.rglob("*.origin")}

    def create_request(torch):
        index = f"http://{server.address}/pytorch"
        requires = ("setuptools", "torch")
        return PythonRequest(
            python="3.12", arch="x86_64", requires=requires, torch=torch, torch_index=index
        )

    with start_faulty_server(tmp_path / "served") as server:
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://{server.address}/pypi")
        pins = uv.resolve_pins(
            request := create_request("torch==2.9.1+cpu"), python, downloads_directory
        )
        expected = {
            **dict.fromkeys(["torch", "pytorch-triton-rocm", "nvidia-nccl-cu12"], "pytorch"),
            **dict.fromkeys(["filelock", "setuptools", "triton"], "pypi"),
        }
        assert install_and_get_origins(tmp_path / "online", pins) == expected
        assert not {"/pytorch/filelock/", "/pytorch/setuptools/"} & set(server.requested_paths)
        assert install_and_get_origins(tmp_path / "locked", {"filelock==9": [locked_hash]}) == {
            "filelock": "pytorch"
        }
        with pytest.raises(ManybuildError, match=r"torch==2\.8\.0"):
            uv.resolve_pins(create_request("torch==2.8.0+cpu"), python, downloads_directory)

        for wheel in pytorch.glob("*/*.whl"):  # An index whose pages link to another directory.
            (page := tmp_path / "simple" / wheel.parent.name / "index.html").parent.mkdir(
                parents=True
            )
            page.write_text(f'<a href="{wheel.as_uri()}">{wheel.name}</a>')
        local_request = structs.replace(request, torch_index=(tmp_path / "simple").as_uri())
        assert uv.resolve_pins(local_request, python, downloads_directory).keys() == pins.keys()
    assert install_and_get_origins(tmp_path / "offline", pins) == expected
