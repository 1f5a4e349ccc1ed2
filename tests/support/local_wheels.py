"""Build requirements that tests write themselves, so that they can modify or replace them."""

import base64
import hashlib
import zipfile


def write_wheel(directory, name, files):
    """Write version 1 of the package `name` with `files`, and return a requirement on it."""
    metadata = f"{name}-1.dist-info"
    files = files | {
        f"{metadata}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n",
        f"{metadata}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    path = directory / f"{name}-1-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        rows = [f"{metadata}/RECORD,,"]
        for member, text in files.items():
            wheel.writestr(member, text)
            checksum = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest())
            rows.append(f"{member},sha256={checksum.decode().rstrip('=')},{len(text)}")
        wheel.writestr(f"{metadata}/RECORD", "\n".join(rows))
    return f"{name} @ {path.as_uri()}"
