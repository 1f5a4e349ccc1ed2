import codecs

import pytest
from markdown_it import MarkdownIt
from support.projects import SCIKIT_BUILD_PYPROJECT

from manybuild.api.readme_table import END_MARKER, START_MARKER

SITE_URL = "https://example.org/whl"
REINSTALL = "pip install --force-reinstall --no-deps"
BASE_CONFIG = f"""
matrix.accel = ["cpu", "cuda-12.8"]
build.gpu-archs = ["8.0", "9.0+PTX"]
package.default.accel = "cpu"
ci.index-url = "{SITE_URL}/"
"""


@pytest.fixture(autouse=True)
def _configure_project(project):
    project.write_files({"pyproject.toml": SCIKIT_BUILD_PYPROJECT}).write_config(
        BASE_CONFIG, python=["3.12", "3.13"]
    )


def parse_table_cells(text):
    """Parse the Markdown table in `text` into rows, with each cell as a list of text fragments."""
    rows = []
    for token in MarkdownIt().enable("table").parse(text):
        if token.type == "table_close":
            break
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline":
            text_parts = (part for part in token.children if part.type in ("text", "code_inline"))
            rows[-1].append([part.content for part in text_parts if part.content.strip()])
    return rows


def test_table_has_row_per_label(run_ci):
    def format_install_cell(index):
        return [f"{REINSTALL} --index-url {SITE_URL}/{index}/ tiny && pip install tiny"]

    assert parse_table_cells(run_ci("readme")) == [
        [["Variant"], ["Python"], ["Linux"], ["GPU architectures"], ["Install"]],
        [["cpu"], ["3.12, 3.13"], ["x86_64"], [], format_install_cell("simple")],
        [
            ["cuda-12.8"],
            ["3.12, 3.13"],
            ["x86_64"],
            ["8.0, 9.0+PTX"],
            format_install_cell("cu128/simple"),
        ],
    ]


@pytest.mark.parametrize(
    ("text", "expected_commands"),
    [
        (
            'package.naming = "suffix"\nci.publish = "pypi"',
            ["pip uninstall -y tiny tiny-cu128 && pip install tiny-cu128"],
        ),
        (
            'ci.publish = "https://example.org/upload"',
            [
                f"{REINSTALL} --index-url {SITE_URL}/simple/ tiny==VERSION+cu128 && pip install "
                "tiny",
            ],
        ),
        (
            'package.outputs = ["conda", "archive"]',
            [
                f"conda install -c {SITE_URL}/conda -c conda-forge 'tiny=*=py*_cu128_12089'",
                "archives",
            ],
        ),
        (
            'matrix.torch = ["2.9.0"]\npackage.naming = "suffix"\nci.publish = "pypi"\n'
            'toolchain.torch-index = "https://example.org/a|b`<i>"',
            [
                "pip install torch==2.9.0+cu128 --extra-index-url 'https://example.org/a|b`<i>'"
                " && pip uninstall -y tiny tiny-cu128-torch2-9-0 tiny-torch2-9-0"
                " && pip install tiny-cu128-torch2-9-0 torch==2.9.0+cu128",
            ],
        ),
    ],
)
def test_install_commands_match_naming_and_target(project, run_ci, text, expected_commands):
    project.write_config(BASE_CONFIG + text)
    assert parse_table_cells(run_ci("readme"))[-1][-1] == expected_commands


def test_surrounding_readme_bytes_preserved(project, run_ci):
    prefix, suffix = codecs.BOM_UTF8 + b"# Caf\xe9\r\n\r\n", b"\r\nMore.\r\n"
    (readme_path := project.directory / "Readme.md").write_bytes(
        prefix + START_MARKER.encode() + b"\r\n" + suffix
    )
    run_ci("readme", "--check", status=1)
    run_ci("readme", "--write")
    assert (
        readme_path.read_bytes()
        == prefix + run_ci("readme").replace("\n", "\r\n").encode() + suffix
    )
    run_ci("readme", "--check")


def test_pipeline_command_updates_existing_table(project, run_ci):
    readme_path = project.write_files({"README.md": "# tiny"}).directory / "README.md"
    run_ci("gitlab", "--write")
    assert readme_path.read_text() == "# tiny"
    run_ci("readme", "--write")
    assert readme_path.read_text() == "# tiny\n\n" + run_ci("readme")
    project.write_config(BASE_CONFIG.replace("8.0", "8.6"), python=["3.12", "3.13"])
    assert "README.md: out of date" in run_ci("gitlab", "--check", status=1)
    run_ci("gitlab", "--write")
    assert "8.6, 9.0+PTX" in readme_path.read_text()


def test_unsafe_readme_update_rejected(project, run_ci):
    readme_path = (
        project.write_files({"README.md": f"{END_MARKER}\nMine.\n{START_MARKER}\n"}).directory
        / "README.md"
    )
    assert "(lines 1, 3)" in run_ci("readme", "--write", status=2)
    readme_path.write_text("# tiny", "utf-16")
    assert "Save it as UTF-8" in run_ci("readme", "--write", status=2)
    assert readme_path.read_text("utf-16") == "# tiny"
    project.write_files({"pyproject.toml": "", "setup.py": ""})
    assert "Set package.name" in run_ci("readme", status=2)
