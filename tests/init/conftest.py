import datetime
import tomllib

import pytest

from manybuild.init.generate import generate_config
from manybuild.plan.row import HostInfo
from manybuild.project import metadata


class GeneratedConfig:
    def __init__(self, directory):
        host, today = HostInfo(arch="x86_64"), datetime.date(2027, 1, 1)
        builder, plan = generate_config(metadata.read_metadata(directory), host, today)
        self.text, self.notes = builder.render_toml(), "\n".join(builder.notes)
        self.document = tomllib.loads(self.text)
        self.matrix = self.document.get("matrix", {})
        self.recipes = {variant.recipe.id: variant.recipe for variant in plan.variants}
        self.first_recipe = plan.variants[0].recipe


@pytest.fixture
def run_init(project):
    """Return a function that writes `files` and generates their configuration as of 2027-01-01."""

    def generate_from_files(files):
        (project.directory / "pyproject.toml").unlink(missing_ok=True)
        return GeneratedConfig(project.write_files(files).directory)

    return generate_from_files
