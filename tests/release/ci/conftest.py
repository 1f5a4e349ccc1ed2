import pytest
from support.pipelines import GroovyProcess

from manybuild.cli.main import main


@pytest.fixture(scope="session")
def groovy_process():
    yield (process := GroovyProcess())
    process.close()


@pytest.fixture
def run_ci(project, capfd, monkeypatch):
    """A function that runs `manybuild ci` on the project, and returns its stdout and stderr."""
    monkeypatch.setenv("MANYBUILD_SOURCE", "the source")

    def run_command(file_kind, *options, status=0, directory=project.directory):
        capfd.readouterr()
        exit_code = main(["ci", file_kind, str(directory), *map(str, options)])
        output = "".join(capfd.readouterr())
        assert exit_code == status, output
        return output

    return run_command
