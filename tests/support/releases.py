"""Installable output directories, written from a project's plan without compiling."""

import datetime
import io
import json
import shutil
import tarfile
import time
import zipfile

import msgspec
import zstandard

from manybuild.artifacts import manifest as manifests
from manybuild.artifacts.manifest import ArtifactRecord, Manifest, TestRecord
from manybuild.artifacts.matching import create_source_record
from manybuild.build.open_session import scan_sources
from manybuild.cache.directory import Cache
from manybuild.config import load
from manybuild.package import naming
from manybuild.plan import matrix
from manybuild.plan.row import HostInfo
from manybuild.project import metadata
from manybuild.project.locate import locate_project
from manybuild.util.files import hash_file, hash_value
from support.projects import run_manybuild

PLATFORM_TAG_FORMAT = "manylinux_2_28_{}"


def write_fake_wheel(directory, name, version, *, tag="py3-none-any", headers="", content=""):
    stem = f"{name.replace('-', '_')}-{version}"
    members = {
        "tiny.py": content,
        f"{stem}.dist-info/METADATA": (
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{headers}"
        ),
        f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n",
        f"{stem}.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(path := directory / f"{stem}-{tag}.whl", "w") as archive:
        for member, text in members.items():
            archive.writestr(zipfile.ZipInfo(member), text)
    return path


def _create_tar_bytes(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name, text in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(text)
            tar.addfile(info, io.BytesIO(text.encode()))
    return buffer.getvalue()


def write_fake_conda_package(directory, name, version, build, content):
    index = {"name": name, "version": version, "build": build, "build_number": 0, "depends": []}
    parts = {
        "pkg": {"share/tiny.txt": content},
        "info": {
            "info/index.json": json.dumps(index | {"subdir": "linux-64"}),
            "info/files": "share/tiny.txt\n",
        },
    }
    with zipfile.ZipFile(path := directory / f"{name}-{version}-{build}.conda", "w") as archive:
        archive.writestr(zipfile.ZipInfo("metadata.json"), '{"conda_pkg_format_version": 2}')
        for part, members in parts.items():
            entry = zipfile.ZipInfo(f"{part}-{path.stem}.tar.zst")
            archive.writestr(entry, zstandard.compress(_create_tar_bytes(members)))
    return path


def _write_artifact(kind, directory, recipe, version, headers, content, abi):
    name, labelled_version = naming.apply_label("tiny", version, recipe)
    python, platform = (
        f"cp{recipe.python.replace('.', '')}",
        PLATFORM_TAG_FORMAT.format(recipe.arch),
    )
    if kind == "wheel":
        tag = f"{python}-{abi or python}-{platform}"
        return write_fake_wheel(
            directory, name, labelled_version, tag=tag, headers=headers, content=content
        )
    if kind == "conda":
        return write_fake_conda_package(
            directory, "tiny", version, recipe.id.replace("-", "_"), content
        )
    (path := directory / f"{name}-{labelled_version}-{python}-{platform}.tar.gz").write_text(
        content
    )
    return path


def write_fake_release(
    project_directory,
    output_directory,
    version="1.0",
    *,
    only=(),
    headers="",
    salt="",
    environ=None,
    abi="",
):
    """Write the output of a build of `project_directory`, and return the artifact paths."""
    output_directory.mkdir(parents=True, exist_ok=True)
    host = HostInfo(arch="x86_64", environ=environ or {}, local_variant_ids=frozenset())
    plan = matrix.create_plan(
        load.load_config(project_directory),
        metadata.read_metadata(project_directory),
        host=host,
        today=datetime.date.today(),
    )
    source_snapshot = scan_sources(
        locate_project(str(project_directory)),
        metadata.read_metadata(project_directory),
        Cache.from_environment(),
        output_directory,
    )
    sources, creation_time = create_source_record(source_snapshot), time.time()
    artifact_paths = []
    for recipe in (variant.recipe for variant in plan.filter_by_id(only).variants):
        content = f"variant = {recipe.id!r}  # {version} {salt}\n"
        kinds = recipe.package.outputs or ["wheel"]
        paths = [
            _write_artifact(kind, output_directory, recipe, version, headers, content, abi)
            for kind in kinds
        ]
        results = {"verify.floor": "passed", "verify.abi3": "not run", "install": "passed"}
        results |= {"test.gpu-command": "not run"} if recipe.test.gpu_command else {}
        for path in paths:
            manifest = Manifest(
                manybuild="0",
                project="tiny",
                artifact=ArtifactRecord(
                    file=path.name, sha256=hash_file(path), size=path.stat().st_size
                ),
                sibling_files=[path.name for path in paths],
                identity=hash_value([recipe.compute_fingerprint(), sources, version, salt, abi]),
                variants={recipe.id: recipe.compute_fingerprint()},
                recipe=msgspec.to_builtins(recipe),
                sources=sources,
                toolchain={},
                backend_requires=[],
                build_requirements=[],
                tests=[
                    TestRecord(variant=recipe.id, name=name, result=result, seconds=0)
                    for name, result in results.items()
                ],
                created=creation_time,
            )
            manifests.write_manifest(output_directory, manifest)
        artifact_paths += paths
    return artifact_paths


def edit_manifest(artifact, edit_function):
    """Rewrite the manifest of `artifact`. `edit_function` modifies its JSON in place."""
    path = artifact.with_name(artifact.name + manifests.SUFFIX)
    edit_function(document := json.loads(path.read_text()))
    path.write_text(json.dumps(document))


class ReleaseProject:
    """A project called tiny, with its output directory beside it."""

    def __init__(self, project):
        self.project, self.dist = project, project.directory.with_name("my [dist]")
        self.site = project.directory.with_name("site")
        project.write_files({"pyproject.toml": '[project]\nname = "tiny"\ndynamic = ["version"]\n'})
        self.write_config()

    def write_config(self, text='matrix.accel = ["cpu", "cuda-12.8"]', python=("3.12",)):
        self.project.write_config(text, python=python)
        return self

    def write_release(self, version="1.0", *, fresh=False, output_directory=None, **options):
        if fresh:
            shutil.rmtree(self.dist)
        return write_fake_release(
            self.project.directory, output_directory or self.dist, version, **options
        )

    def run_index(self, *arguments, status=0):
        result = run_manybuild("index", self.dist, "--json", *arguments)
        assert result.returncode == status, result.stderr
        return json.loads(result.stdout) if result.stdout else result.stderr

    def run_publish(self, *arguments, env=None):
        return run_manybuild(
            "publish", self.dist, "--project", self.project.directory, *arguments, env=env
        )

    def publish_as_json(self, *arguments, env=None, status=0):
        result = self.run_publish("--json", *arguments, env=env)
        assert result.returncode == status, result.stdout + result.stderr
        return json.loads(result.stdout)

    def get_rejection_text(self, *arguments, env=None):
        """Run a `publish` that must fail, and return its findings as text."""
        findings = self.publish_as_json(*arguments or ["--check"], env=env, status=1)["findings"]
        return "\n".join(f"{finding['cause']}: {finding['evidence']}" for finding in findings)


def collect_file_statuses(result):
    return {entry["status"] for entry in result["files"]}


def snapshot_directory(directory):
    """Return the inode and mtime of each file below `directory`, to detect any write."""
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}
