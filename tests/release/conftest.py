import pytest
from support.releases import ReleaseProject


@pytest.fixture
def release_project(project):
    return ReleaseProject(project)
