"""Plan a configuration without a subprocess or a project directory."""

import datetime
import textwrap
import tomllib
from pathlib import Path

from manybuild.config.load import parse_config
from manybuild.plan import matrix
from manybuild.plan.row import HostInfo
from manybuild.project.metadata import ProjectMetadata


def plan_config(text, *, environ=None, host_arch="x86_64", gpus=(), **metadata_fields):
    metadata_fields.setdefault("backend", "scikit_build_core.build")
    metadata_fields.setdefault("directory", Path(__file__).parent / "absent")
    return matrix.create_plan(
        parse_config(tomllib.loads(textwrap.dedent(text)), "manybuild.toml"),
        ProjectMetadata(**metadata_fields),
        host=HostInfo(arch=host_arch, environ=environ or {}, detect_gpu_archs=lambda: gpus),
        today=datetime.date(2027, 1, 1),
    )


def plan_recipes(text, **options):
    return {variant.recipe.id: variant.recipe for variant in plan_config(text, **options).variants}
