import json
import os
import shlex
import shutil
import ssl
import subprocess
import sys
import uuid
from pathlib import Path

import msgspec
import pytest
from support import conda_tools, container_images
from support.container_images import run_podman
from support.projects import run_manybuild
from uv import find_uv_bin

from manybuild import DEFAULT_PYTHON_VERSION

SCRIPT_CONFIG = """
matrix.python = ["3.12"]
package = { name = "tiny", version = "1.0" }
build = { backend = "script", command = "true" }
"""
SPECIAL_TEXT = """it's "$HOME" `id` $(id) <<EOF \\\nRUN false # é"""


def run_image_command(project, kind, *arguments, status=0):
    result = run_manybuild("image", kind, *arguments, cwd=project.directory)
    assert result.returncode == status, result.stderr
    return result.stderr if status else result.stdout


def parse_instructions(dockerfile):
    """Split `dockerfile` into instructions, as a container engine does."""
    lines = dockerfile.replace("\\\n", "").splitlines()
    return [tuple(line.split(" ", 1)) for line in lines if line and line[0] != "#"]


def parse_steps(dockerfile):
    run_instructions = (
        instruction_args
        for keyword, instruction_args in parse_instructions(dockerfile)
        if "container install" in instruction_args
    )
    return [json.loads(shlex.split(instruction)[-1]) for instruction in run_instructions]


def parse_services(text):
    return msgspec.yaml.decode(text)["services"]


def test_builder_has_variant_toolchain(project):
    project.copy_saxpy_example()
    cuda_dockerfile, cpu_dockerfile = (
        run_image_command(project, "builder", "--only", variant_id)
        for variant_id in ("cp313-cu128", "cp312-cpu")
    )
    specs = {
        s["conda"]["part"]: s["conda"]["specs"]
        for s in parse_steps(cuda_dockerfile)
        if "conda" in s
    }
    assert "cuda-version 12.8.*" in specs["libraries"]
    assert specs["python"] == ["python 3.13.* *_cp313"]
    assert "cuda" not in cpu_dockerfile
    assert parse_steps(cuda_dockerfile)[:3] == parse_steps(cpu_dockerfile)[:3]  # Shared layers.
    assert "cp312-cpu, cp312-cu128" in run_image_command(project, "builder", status=2)


def test_settings_escaped_in_dockerfile(project):
    project.write_files({"manybuild.toml": SCRIPT_CONFIG})
    baseline_dockerfile = run_image_command(
        project, "builder", "--set", "ci.install=x", "--set", "toolchain.packages=['x']"
    )
    text = json.dumps(SPECIAL_TEXT)
    settings = ["--set", f"ci.install={text}", "--set", f"toolchain.packages=[{text}]"]
    dockerfile = run_image_command(project, "builder", *settings)
    parsed_instructions = parse_instructions(dockerfile)
    assert [token for token, _ in parsed_instructions] == [
        token for token, _ in parse_instructions(baseline_dockerfile)
    ]
    assert [
        json.loads(instruction_args)[-1]
        for _, instruction_args in parsed_instructions
        if "/pip" in instruction_args
    ] == [SPECIAL_TEXT]
    assert json.loads(parsed_instructions[-1][1])[3:7] == settings
    (run_instruction,) = (
        instruction_args
        for _, instruction_args in parsed_instructions
        if '"libraries"' in instruction_args
    )
    assert "<<" not in run_instruction
    token = run_instruction.partition("container install")[2]
    output = subprocess.check_output(["sh", "-c", f"printf %s {token}"])
    assert json.loads(output)["conda"]["specs"] == [SPECIAL_TEXT]


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("runtime", ["--set", 'package.runtime-image="a\\nRUN id"'], "package.runtime-image"),
        ("runtime", ["--dist", "$HOME"], "remove the character '$'"),
        ("runtime", ["--dist", ".."], "the Docker build context"),
        ("runtime", ["--set", "ci.install=../manybuild"], "the Docker build context"),
        ("runtime", ["--set", "build.sanitizer=address"], "built with build.sanitizer"),
        ("builder", ["--set", "toolchain.source=system"], "Set toolchain.image"),
    ],
)
def test_invalid_image_settings_rejected(project, kind, arguments, message):
    project.write_files({"manybuild.toml": SCRIPT_CONFIG})
    assert message in run_image_command(project, kind, *arguments, status=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["install"], "requires one step"),
        (["install", "not JSON"], "does not support this step"),
        (["install", '{"step": "tool-0"}'], "does not support this step"),
        (["run", "--", "build", "--help"], "requires a builder image"),
    ],
)
def test_container_command_rejects_invalid_use(arguments, message):
    result = run_manybuild("container", *arguments)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


def test_container_run_forwards_all_arguments(tmp_path):
    (tmp_path / "fallback").mkdir()
    script = (
        "from manybuild.cli.main import main\n"
        "from manybuild.images import entry_point\n"
        f"entry_point.TOOL_DIRECTORY = {str(tmp_path)!r}\n"
        "main()"
    )
    for arguments in (["build", "--help"], ["--version"], ["diagnose", "--", "-absent.log"]):
        command = [sys.executable, "-c", script, "container", "run", "--", *arguments]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        expected = run_manybuild(*arguments, cwd=tmp_path)
        assert (result.returncode, result.stderr) == (expected.returncode, expected.stderr)
        assert result.stdout.split() == expected.stdout.split()


def test_outdated_lock_rejected(project):
    project.write_files({"manybuild.toml": SCRIPT_CONFIG, "manybuild.lock": "version = 1"})
    assert "Run manybuild lock" in run_image_command(project, "builder", status=2)


def test_build_context_is_checkout_root(project):
    project.write_files({"python/manybuild.toml": SCRIPT_CONFIG}).commit_all()
    result = json.loads(run_image_command(project, "builder", "python", "--json"))
    assert result["context"] == str(project.directory)
    command = json.loads(parse_instructions(result["text"])[-1][1])
    assert (command[2], command[-1]) == ("python", "./python/dist")


def test_compose_omits_only_unsupported_services(project):
    project.copy_saxpy_example('accel = ["cpu", "rocm-6.3"]')
    result = run_manybuild("image", "compose", cwd=project.directory)
    assert list(parse_services(result.stdout)) == ["build-cp312-cpu", "run-cp312-cpu"]
    assert "Set package.runtime-image" in result.stderr


def test_docker_compose_parses_file(project, toolchains):
    rule = f"""
        when = {{ accel = "cuda" }}
        package.runtime-image = "nvidia/cuda:{{cuda}}.0-runtime-ubuntu24.04"
        toolchain.packages = [{json.dumps(SPECIAL_TEXT)}]
        build.secrets = ["LICENSE_TOKEN"]
    """
    project.copy_saxpy_example('accel = ["cpu", "cuda-12.8"]\narch = ["x86_64", "aarch64"]', rule)
    (project.directory / "compose.yaml").write_text(
        run_image_command(project, "compose", "--only", "*x86_64")
    )
    executable = next(conda_tools.install_conda_packages("docker-compose").rglob("docker-compose"))
    env = {"HOME": str(project.directory), "MANYBUILD_SOURCE": "here", "LICENSE_TOKEN": "hidden"}
    command = [executable, "--profile=run", "config", "--format=json"]
    result = subprocess.run(command, cwd=project.directory, env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    parsed_services = json.loads(result.stdout)["services"]
    assert len(parsed_services) == 4
    for kind, name in {"builder": "build", "runtime": "run"}.items():
        build = parsed_services[f"{name}-cp312-cu128-x86_64"]["build"]
        assert build["args"] == {"MANYBUILD_SOURCE": "here"}
        # `config` prints a compose file again, so a `$` that is text is still doubled.
        expected = run_image_command(project, kind, "--only", "cp312-cu128-x86_64").replace(
            "$", "$$"
        )
        assert build["dockerfile_inline"] == expected
    assert "ARG BASE=nvidia/cuda:12.8.0-runtime-ubuntu24.04\n" in expected
    assert parsed_services["build-cp312-cu128-x86_64"]["environment"]["LICENSE_TOKEN"] == "hidden"
    assert "deploy" not in parsed_services["run-cp312-cpu-x86_64"]


@pytest.fixture
def build_image(project_with_toolchains, monkeypatch, tmp_path):
    """A function that builds a Dockerfile with this checkout's manybuild, on local base images."""
    container_images.use_podman(monkeypatch)
    root = Path(__file__).parents[2]
    wheels = project_with_toolchains.directory / "tools"
    subprocess.run([find_uv_bin(), "build", "-q", "--wheel", "-o", wheels, root], check=True)
    label = f"manybuild-test={uuid.uuid4().hex}"
    (directory := tmp_path / "installer").mkdir()
    shutil.copyfile(ssl.get_default_verify_paths().cafile, directory / "trusted.pem")
    python_prefix = conda_tools.install_conda_packages(f"python {DEFAULT_PYTHON_VERSION}.*")
    unused_files = shutil.ignore_patterns("include", "share", "terminfo", "tk*", "tcl*", "*.a")
    shutil.copytree(python_prefix, directory / "python", symlinks=True, ignore=unused_files)
    (directory / "Dockerfile").write_text(
        f"FROM {container_images.get_or_create_image()}\nLABEL {label}\nCOPY trusted.pem /\n"
        "COPY python /usr/local\nENV SSL_CERT_FILE=/trusted.pem PIP_CERT=/trusted.pem\n"
    )
    installer_image = run_podman("build", "--quiet", directory).split()[-1]
    image_ids = []

    def build_kind(kind, *arguments):
        source = f"ci.install=./tools/{next(wheels.glob('*.whl')).name}"
        (file := tmp_path / kind).write_text(
            run_image_command(project_with_toolchains, kind, "--set", source, *arguments)
        )
        options = [f"--build-arg=INSTALLER={installer_image}", f"--file={file}", "--network=host"]
        image_ids.append(
            run_podman("build", "--quiet", *options, project_with_toolchains.directory).split()[-1]
        )
        return image_ids[-1]

    yield build_kind
    for name in image_ids:
        run_podman("rmi", name)
    run_podman("image", "prune", "--force", f"--filter=label={label}")


@pytest.mark.slow
def test_builder_works_offline_and_runtime_runs_artifact(project_with_toolchains, build_image):
    settings = f"""
        toolchain = {{ source = "system", image = "{container_images.get_or_create_image("g++")}" }}
        package.runtime-image = "{container_images.get_or_create_image()}"
    """
    project_with_toolchains.write_setuptools_project().write_config(settings).commit_all()
    assert project_with_toolchains.run_command("lock").returncode == 0
    builder_image = build_image("builder")
    owner_uid = os.getuid() or 4321
    subprocess.run(["chown", "-R", str(owner_uid), project_with_toolchains.directory], check=True)
    run_podman(
        "run",
        "--rm",
        "--network=none",
        f"--volume={project_with_toolchains.directory}:/project",
        builder_image,
    )
    (wheel,) = project_with_toolchains.directory.glob("dist/*.whl")
    assert wheel.stat().st_uid == owner_uid
    toolchain = json.loads(Path(f"{wheel}.manifest.json").read_text())["toolchain"]
    assert (
        toolchain["python"][0] in (project_with_toolchains.directory / "manybuild.lock").read_text()
    )

    subprocess.run(["chown", "-R", str(os.getuid()), project_with_toolchains.directory], check=True)
    run_args = ["run", "--rm", "--network=none", "--user=4321", build_image("runtime")]
    assert run_podman(*run_args, "python", "-c", "import tiny; print(tiny.answer())") == "42\n"
    wheel.write_bytes(wheel.read_bytes() + b"\0")
    with pytest.raises(AssertionError, match="is not the file that was verified"):
        build_image("runtime")
