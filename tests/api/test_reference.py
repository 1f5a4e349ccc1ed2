"""docs/api.md matches `manybuild.api`."""

import inspect
import re
import subprocess
import sys

import pytest
from msgspec import Struct
from support.doc_runner import ROOT, find_missing_line, iterate_code_blocks

from manybuild import api

PAGE = ROOT / "docs/api.md"
TEXT = PAGE.read_text("utf-8")


def test_example_prints_documented_output():
    example, output, *_ = iterate_code_blocks(PAGE)
    result = subprocess.run(
        [sys.executable, "-c", example.text], cwd=ROOT, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert find_missing_line(output.text.splitlines(), result.stdout) is None


def test_every_exported_name_is_documented():
    assert [name for name in api.__all__ if not re.search(rf"`(api\.)?{name}\b", TEXT)] == []


def test_exported_structs_are_frozen():
    values = [getattr(api, name) for name in api.__all__]
    structs = [value for value in values if inspect.isclass(value) and issubclass(value, Struct)]
    assert api.PlanOptions in structs
    assert [struct for struct in structs if not struct.__struct_config__.frozen] == []


@pytest.mark.parametrize(
    ("name", "parameters"), re.findall(r"^\| `(\w+)\((.*?)\)` \|", TEXT, re.MULTILINE)
)
def test_documented_parameters_exist(name, parameters):
    documented_names = re.findall(r"(?:^|, )(\w+)", parameters)
    actual_names = list(inspect.signature(getattr(api, name)).parameters)
    assert documented_names == actual_names[: len(documented_names)]


def test_import_loads_no_implementation():
    script = "import sys, manybuild.api; print(*sorted(m for m in sys.modules if 'manybuild' in m))"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["manybuild", "manybuild.api"]
