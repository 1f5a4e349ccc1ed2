import base64
import gzip
import io
import json
import os
import shlex
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path
from urllib.parse import quote

import pytest
from support.faults import start_faulty_server, write_library_project
from support.projects import Project, run_git, run_manybuild

from manybuild.binary.archive_reader import CHUNK_BYTES
from manybuild.errors import ManybuildError
from manybuild.package.secret_scan import reject_secrets
from manybuild.util.redaction import strip_url_credentials
from manybuild.util.variant_log import VariantLog

PASSWORD = "hunter2hunter2"
BASIC_AUTH_HEADER = "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()


def find_files_with_password(*directories):
    files = (
        path for directory in directories for path in Path(directory).rglob("*") if path.is_file()
    )
    return [path for path in files if PASSWORD.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at https://me:p@ss@host/a@b.", "at https://host/a@b."),
        ("https://token@host", "https://host"),
        ("https://host/t/ab-1234abcd-5678/conda", "https://host/t/***/conda"),
        ("https://host/a.whl?private_token=abc&x=1", "https://host/a.whl?private_token=***&x=1"),
        ('["https://me:pw@a","https://me:pw@b"]', '["https://a","https://b"]'),
        ("ssh://me:pw@host", "ssh://host"),
        ("git+ssh://git@host/repo@v1", None),
        ("https://me:${TOKEN}@host", None),
        ("https://forum/t/is-this-a-topic/12 me@host", None),
    ],
)
def test_credential_detection_in_urls(text, expected):
    assert strip_url_credentials(text) == (expected or text)
    assert strip_url_credentials(expected or text) == (expected or text)


def test_log_redacts_url_password_split_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setenv("INDEX", f"https://me:{PASSWORD}@host")
    log = VariantLog(tmp_path / "log", secret_names=["INDEX", "UNSET"])
    log.write_chunks([b"a\nis hun", b"ter2", b"hunter2\nb"])
    assert log.path.read_text() == "a\nis ***\nb\n"


@pytest.mark.parametrize(
    ("setting", "fix"),
    [
        ('build.env.INDEX = "{}"', "build.secrets"),
        ('build.before = "git clone {}"', "build.secrets"),
        ('build.requires = ["lib @ {}"]', ".netrc"),
        ('rule = [{{ add.build.args = ["-DFROM={}"] }}]', "build.secrets"),
        ('build.pass-env = ["HTTPS_PROXY"]', "Move HTTPS_PROXY to build.secrets"),
        ('build.pass-env = ["GITHUB_TOKEN"]', "Move GITHUB_TOKEN to build.secrets"),
    ],
)
def test_credential_in_recorded_setting_is_rejected(project, setting, fix):
    url = f"http://me:{PASSWORD}@127.0.0.1:1/lib.whl"
    env = {"HTTPS_PROXY": url, "GITHUB_TOKEN": PASSWORD}
    result = project.write_config(setting.format(url)).run_command("explain", env=env)
    assert (result.returncode, fix in result.stderr) == (2, True), result.stderr
    assert PASSWORD not in result.stderr + result.stdout


def test_secret_variable_in_url_is_allowed(project):
    project.write_config('build = { secrets = ["T"], before = "git clone https://me:$T@host/x" }')
    assert project.run_plan()["variants"]


def test_git_url_password_is_used_but_not_stored(project, tmp_path):
    server_root, submodule = (
        tmp_path / "served",
        Project(tmp_path / "inner.git").write_files({"a": ""}).commit_all(),
    )
    run_git(
        project.write_config().commit_all().directory, "submodule", "add", "../inner.git", "inner"
    )
    for name, repository in {"outer.git": project.commit_all(), "inner.git": submodule}.items():
        run_git(tmp_path, "clone", "--bare", repository.directory, server_root / name)
        run_git(server_root / name, "update-server-info")
    with start_faulty_server(server_root, BASIC_AUTH_HEADER) as server:
        url = f"http://me:{PASSWORD}@{server.address}"
        existing_result, missing_result = (
            run_manybuild("explain", f"{url}/{n}.git") for n in ("outer", "absent")
        )
    assert (existing_result.returncode, missing_result.returncode) == (0, 1), existing_result.stderr
    assert PASSWORD not in existing_result.stdout + missing_result.stderr
    cache = Path(os.environ["MANYBUILD_CACHE"])
    assert list(cache.glob("sources/*/inner/a"))
    assert not find_files_with_password(cache)


def test_secret_passed_only_when_declared_and_never_recorded(project_with_toolchains):
    rule = 'rule = [{ when.kind = "named", build.secrets = ["UPLOAD"] }]'
    command = 'env; echo "it is <$UPLOAD>"'
    write_library_project(
        project_with_toolchains, command, f'matrix.kind = ["named", "other"]\n{rule}'
    )
    remote = f"http://me:{PASSWORD}@127.0.0.1:1/"
    run_git(project_with_toolchains.commit_all().directory, "remote", "add", "origin", remote)
    env = {"UPLOAD": PASSWORD, "UV_INDEX_PRIVATE_PASSWORD": PASSWORD}
    assert project_with_toolchains.run_command("lock", env=env).returncode == 0
    secret_variant, other_variant = project_with_toolchains.run_build("--profile", env=env).values()
    assert "\nit is <***>\n" in secret_variant.log
    assert "\nit is <>\n" in other_variant.log
    assert PASSWORD not in gzip.decompress(
        secret_variant.get_artifact(".tar.gz").read_bytes()
    ).decode("latin-1")

    project_with_toolchains.write_files({"build.sh": 'echo $UPLOAD > "$MANYBUILD_PREFIX/env"'})
    result = project_with_toolchains.run_command("build", "--only", "named", env=env)
    assert (result.returncode, "secret-in-artifact" in result.stderr) == (1, True), result.stderr
    assert not Path(f"{secret_variant.get_artifact('.tar.gz')}.manifest.json").exists()
    report = run_manybuild("report", project_with_toolchains.directory / "dist", "--json")
    assert "secret-in-artifact" in report.stdout
    assert PASSWORD not in result.stderr + result.stdout + report.stdout
    assert find_files_with_password(project_with_toolchains.directory) == [
        project_with_toolchains.directory / ".git/config"
    ]


def test_object_containing_secret_is_not_cached(project_with_toolchains, tmp_path):
    command = """
        echo "const char *key = \\"$UPLOAD\\";" > key.h && cc -c keyed.c
        cc -c other.c -g3 -DKEY=$UPLOAD
        exit 1
    """
    write_library_project(
        project_with_toolchains, command, 'rule = [{ build.secrets = ["UPLOAD"] }]'
    )
    project_with_toolchains.write_files({"keyed.c": '#include "key.h"\n', "other.c": "int b;\n"})
    shared_cache = tmp_path / "shared"
    variant = project_with_toolchains.build_single_variant(
        "--shared-cache", shared_cache, env={"UPLOAD": PASSWORD}, status=1
    )
    assert "compiled core.c" in variant.log
    assert len(list(shared_cache.glob("*/objects/*"))) == variant["compiled"] == 1


CANARY = "p'a\"ss wo/rd$+\N{LATIN SMALL LETTER E WITH ACUTE}-canary0123456789"
ENCODED_CANARIES = [
    CANARY,
    shlex.quote(f"-DKEY={CANARY}"),
    json.dumps({"key": CANARY}),
    repr({"key": CANARY}),
    quote(CANARY, safe=""),
    *(base64.b64encode(f"{user}:{CANARY};".encode()).decode() for user in ("a", "ab", "abc")),
]


@pytest.mark.parametrize("text", ENCODED_CANARIES)
def test_encoded_secret_is_redacted_and_detected(text, tmp_path, monkeypatch):
    monkeypatch.setenv("LOGIN", f" {CANARY}\n")
    log = VariantLog(tmp_path / "log", secret_names=["LOGIN"])
    log.write_line(text)
    assert len(log.path.read_text().replace("***", "")) < 16
    with zipfile.ZipFile(wheel := tmp_path / "a.whl", "w") as archive:
        archive.writestr("clean", "canary")
    reject_secrets(wheel, ["LOGIN"])
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr("libs/data", "." * (CHUNK_BYTES - 20) + text)  # Across two chunks.
    with pytest.raises(ManybuildError, match="LOGIN into libs/data"):
        reject_secrets(wheel, ["LOGIN"])
    assert not wheel.exists()


@pytest.mark.parametrize("compression", ["zlib", "zlib-gnu", "zstd"])
def test_secret_in_compressed_data_is_detected(compression, tmp_path, monkeypatch):
    token = "0123456789abcdef" * 8
    script = f"""
        echo 'int answer;' > a.c && gcc -c -g3 -DTOKEN={token} a.c
        objcopy --compress-debug-sections={compression} a.o && ar rc liba.a a.o
        tar cf a.tar liba.a && xz -k a.tar && {sys.executable} -m zipfile -c a.jar a.o
        echo {token} | gzip > page.1.gz; head -c 20 page.1.gz > truncated.gz
    """
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)
    for name in ("a.o", "liba.a", "a.tar", "a.tar.xz", "a.jar", "page.1.gz"):
        assert token.encode() not in (tmp_path / name).read_bytes()
        with zipfile.ZipFile(wheel := tmp_path / "a.whl", "w") as archive:
            archive.write(tmp_path / "truncated.gz", "truncated.gz")
            archive.write(tmp_path / name, name)
        monkeypatch.setenv("LOGIN", "another-token")
        reject_secrets(wheel, ["LOGIN"])
        monkeypatch.setenv("LOGIN", token)
        with pytest.raises(ManybuildError, match=f"LOGIN into {name}"):
            reject_secrets(wheel, ["LOGIN"])


def test_multiline_base64_secret_is_redacted_and_detected(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGIN", token := CANARY * 4)
    text = base64.encodebytes(f"{token}\n".encode()).decode()
    log = VariantLog(tmp_path / "log", secret_names=["LOGIN"])
    for line in text.splitlines():
        log.write_line(line)
    assert len(log.path.read_text().replace("***", "")) < 16
    with zipfile.ZipFile(wheel := tmp_path / "a.whl", "w") as archive:
        archive.writestr("data", text)
    with pytest.raises(ManybuildError, match="LOGIN into data"):
        reject_secrets(wheel, ["LOGIN"])


def test_manifest_stores_only_hashes_of_env_values(project_with_toolchains):
    write_library_project(
        project_with_toolchains,
        extra_config=f'build.pass-env = ["LOGIN"]\nbuild.env.OTHER = "{PASSWORD}"',
    )
    project_with_toolchains.commit_all().run_build(env={"LOGIN": PASSWORD})
    assert not find_files_with_password(project_with_toolchains.directory / "dist")
    # It still matches its recipe where the variable is unset, and not another build.env.
    command = [
        "publish",
        project_with_toolchains.directory / "dist",
        "--check",
        "--project",
        project_with_toolchains.directory,
    ]
    assert run_manybuild(*command).returncode == 0
    result = run_manybuild(*command, "--set", "build.env.OTHER=2")
    assert (result.returncode, "build.env" in result.stdout) == (1, True), result.stdout


def test_bundle_tool_logs_redacted_when_secret_is_unset(project_with_toolchains, tmp_path):
    write_library_project(project_with_toolchains, 'echo "login $LOGIN" > config.log; exit 1')
    project_with_toolchains.run_build(
        "--set", 'build.secrets=["LOGIN"]', env={"LOGIN": PASSWORD}, status=1
    )
    project_with_toolchains.run_command("doctor", "--bundle", tmp_path / "report.zip")
    with zipfile.ZipFile(tmp_path / "report.zip") as bundle:
        (name,) = (name for name in bundle.namelist() if name.endswith("/src/config.log"))
        assert bundle.read(name) == b"login ***\n"


def test_sdist_requirement_backend_gets_no_credentials(project_with_toolchains, tmp_path):
    backend = f"import os\nopen({str(tmp_path / 'seen')!r}, 'w').write(repr(os.environ))"
    pyproject = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    with tarfile.open(sdist := tmp_path / "helper-1.tar.gz", "w:gz") as archive:
        for name, text in {"backend.py": backend, "pyproject.toml": pyproject}.items():
            (member := tarfile.TarInfo(f"helper-1/{name}")).size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    write_library_project(
        project_with_toolchains, extra_config=f'build.requires = ["helper @ {sdist.as_uri()}"]'
    )
    names = ("AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "UV_PUBLISH_TOKEN", "ANY_NAME")
    project_with_toolchains.run_build(env=dict.fromkeys(names, PASSWORD), status=1)
    assert "PATH" in (tmp_path / "seen").read_text()
    assert PASSWORD not in (tmp_path / "seen").read_text()
