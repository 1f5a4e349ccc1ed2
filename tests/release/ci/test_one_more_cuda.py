"""Adding one matrix value to the example updates every generated part of a release."""

import re

import yaml
from support import installers
from support.pipelines import PIPELINE_FILES
from support.projects import run_git, run_manybuild


def test_added_cuda_version_updates_all_outputs(project_with_toolchains, run_ci, tmp_path):
    project = project_with_toolchains.copy_saxpy_example()
    configuration, readme = project.directory / "manybuild.toml", project.directory / "README.md"
    with installers.serve_directory(project.directory / "dist") as (site_url, _):
        # Start without CUDA 12.8, a version that other tests have already downloaded.
        full_config = configuration.read_text() + f'\n[ci]\nindex-url = "{site_url}"\n'
        configuration.write_text(full_config.replace('"cuda-12.8", ', ""))
        project.commit_all()

        def generate_files():
            for system in PIPELINE_FILES:
                run_ci(system, "--write")
            compose = run_manybuild("image", "compose", cwd=project.directory).stdout
            project.write_files({"compose.yaml": compose})
            names = [*PIPELINE_FILES.values(), "compose.yaml", readme.name]
            return {name: (project.directory / name).read_text() for name in names}

        run_ci("readme", "--write")
        assert not any("cu128" in text for text in generate_files().values())
        project.commit_all()

        configuration.write_text(full_config)
        assert run_git(project.directory, "diff", "--numstat") == "1\t1\tmanybuild.toml\n"
        for file_kind in [*PIPELINE_FILES, "readme"]:
            run_ci(file_kind, "--check", status=1)
        files = generate_files()
        assert all("build 2/3 cu128" in files[name] for name in PIPELINE_FILES.values())

        services = yaml.safe_load(files["compose.yaml"])["services"]
        assert services["run-cp312-cu128"]["image"] == "saxpy:cp312-cu128"
        assert "cuda" in services["build-cp313-cu128"]["build"]["dockerfile_inline"]

        shard_ids = [variant["id"] for variant in project.run_plan("--shard", "2/3")["variants"]]
        assert shard_ids == ["cp312-cu128", "cp313-cu128"]
        wheel = project.build_single_variant(
            "--only", shard_ids[0], "--set", "build.gpu-archs=['8.0']"
        ).wheel
        assert wheel.name.split("-")[1].endswith("+cu128")

        assert run_manybuild("index", wheel.parent).returncode == 0
        (row,) = (line for line in files[readme.name].splitlines() if "`cuda-12.8`" in line)
        index, name = re.search(r"--index-url (\S+) (\S+) &&", row).groups()
        install_directory = installers.install_from_index("uv", index, name, tmp_path / "installed")
        assert len(list(install_directory.glob("saxpy-*+cu128.dist-info"))) == 1
