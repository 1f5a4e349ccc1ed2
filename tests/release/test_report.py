import itertools
import json
import shutil
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from support.output_directories import FakeOutputDirectory, create_large_output, expand_axes
from support.projects import run_manybuild

from manybuild.cli import report_markdown
from manybuild.errors import Finding
from manybuild.plan.axes import format_variant_id
from manybuild.report import grid, results, timeline
from manybuild.report.results import BuildReport, VariantReport

CPU_AXES, CUDA_AXES = expand_axes(python=["3.12"], accel=["cpu", "cuda-12.8"])


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def list_attribute_values(self, attribute):
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]

    def get_structure(self):
        return [(tag, sorted(attributes)) for tag, attributes in self.tags]


def render_pages(directory):
    """Return the parsed HTML report, and the Markdown report as GitHub's dialect renders it."""
    result = run_manybuild("report", directory, "--html", directory / "report.html", "--markdown")
    assert result.returncode == 0, result.stderr
    rendered = MarkdownIt("commonmark").enable("table").render(result.stdout)
    return ParsedPage((directory / "report.html").read_text()), ParsedPage(rendered)


def get_statuses(directory):
    variants = json.loads(run_manybuild("report", directory, "--json").stdout)["variants"]
    return {variant["id"]: variant["status"] for variant in variants}


def test_report_of_real_build_with_failure(project_with_toolchains):
    source = "#if BROKEN\n#include <absent.h>\n#endif\nint answer(void) { return 42; }\n"
    project_with_toolchains.write_setuptools_project(source).write_config("""
        matrix.broken = ["0", "1"]
        build.env.CFLAGS = "-DBROKEN={broken}"
        test.gpu-command = "true"
    """).run_build(status=1)
    for page in render_pages(project_with_toolchains.directory / "dist"):
        assert "1 of 2 variants failed" in page.text
        assert page.text.index("header-missing") < page.text.index("Matrix")
        assert "absent.h" in page.text
        assert "3 passed" in page.text


def test_skipped_gpu_test_not_shown_as_passed(tmp_path):
    FakeOutputDirectory(tmp_path).add_built_variant(
        CUDA_AXES, tests={"test.gpu-command": "not run"}
    )
    html, markdown = render_pages(tmp_path)
    for page in (html, markdown):
        assert "The GPU test did not run for 1 variant." in page.text
        assert "1 passed, GPU test not run" in page.text
    assert "cell partly" in html.list_attribute_values("class")
    assert "✅" not in markdown.text

    FakeOutputDirectory(tmp_path).add_built_variant(CUDA_AXES, tests={"test.gpu-command": "passed"})
    html, markdown = render_pages(tmp_path)
    assert "cell passed" in html.list_attribute_values("class")
    assert "not run" not in html.text + markdown.text


def test_failed_gpu_test_shown_as_failure(tmp_path):
    FakeOutputDirectory(tmp_path).add_built_variant(CUDA_AXES, tests={"test.gpu-command": "failed"})
    (tmp_path / "logs/cp312-cu128.gpu.log").touch()
    html, markdown = render_pages(tmp_path)
    for page in (html, markdown):
        assert "1 of 1 variant failed" in page.text
        assert "1 passed, GPU test failed" in page.text
        assert "not run" not in page.text
    assert "./logs/cp312-cu128.gpu.log" in html.list_attribute_values("href")


def test_untrusted_text_is_escaped(tmp_path):
    def render_report(name, text):
        directory = FakeOutputDirectory(
            tmp_path / name, project=text.replace("/", "").replace("\n", "")
        )
        directory.write_matrix_table(
            [CPU_AXES, CUDA_AXES], [({"python": "3.12", "accel": "rocm-6.3"}, text)]
        )
        finding = Finding(cause="unknown", evidence=f"1: {text}", fix=text)
        directory.add_failed_variant(CPU_AXES, error=text, findings=[finding], log_end=[text])
        size_breakdown = {f"GPU code for {text}": 5}
        directory.add_built_variant(
            CUDA_AXES, tests={text: "not run"}, size_breakdown=size_breakdown, findings=[finding]
        )
        return render_pages(directory.path)

    tag = "<img src=x onerror=alert(1)>"
    special_text = (
        f"\"'></pre></style></details>{tag}{{{{7*7}}}} | [a](//b)\n```\n````\n# *c*\x1b[2J\u202e"
    )
    for page, baseline_page in zip(
        render_report("odd", special_text), render_report("plain", "word"), strict=True
    ):
        assert page.get_structure() == baseline_page.get_structure()
        assert f"{tag}{{{{7*7}}}}" in page.text
    assert "\x1b" not in run_manybuild("report", tmp_path / "odd").stdout


def test_large_page_is_self_contained_with_valid_links(tmp_path):
    create_large_output(tmp_path)
    html, markdown = render_pages(tmp_path)
    assert not {"script", "link", "img"} & {tag for tag, _ in html.tags}
    assert "url(" not in html.text
    anchors = {f"#{name}" for name in html.list_attribute_values("id")}
    assert len(anchors) == 200
    assert all(
        link in anchors or (tmp_path / link).is_file()
        for link in html.list_attribute_values("href")
    )
    for page in (html, markdown):
        assert "all and only cuda-13.0 with pre-cxx11 with blas mkl" in page.text
        assert "This directory has no result for 3 variants." in page.text
        assert "gfx942" in page.text


def test_merged_directories_and_incomplete_artifact(tmp_path):
    for name, axes in (("one", CPU_AXES), ("two", CUDA_AXES)):
        FakeOutputDirectory(tmp_path / name).write_matrix_table([CPU_AXES, CUDA_AXES])
        FakeOutputDirectory(tmp_path / name).add_built_variant(axes)
    assert get_statuses(tmp_path / "one") == {"cp312-cpu": "built", "cp312-cu128": "no result"}
    merged_directory = shutil.copytree(tmp_path / "two", tmp_path / "one", dirs_exist_ok=True)
    (merged_directory / "logs/profile.json").write_text('{"traceEvents": []}')
    # The manifest still provides the result.
    (merged_directory / "logs/cp312-cpu.json").write_text('{"version": 1, "id')
    assert get_statuses(merged_directory) == {"cp312-cpu": "built", "cp312-cu128": "built"}
    next(merged_directory.glob("*cu128.whl")).write_text("cut")
    assert get_statuses(merged_directory)["cp312-cu128"] == "incomplete"
    assert "is not the file that was tested" in render_pages(merged_directory)[0].text


def test_markdown_truncated_to_github_limit_keeps_failures(tmp_path):
    directory = FakeOutputDirectory(tmp_path)
    directory.write_matrix_table(
        expand_axes(first=[f"{n:040}" for n in range(100)], second=map(str, range(150)))
    )
    directory.add_failed_variant({"first": "a", "second": "b"}, error="é" * 2_000_000)
    text = report_markdown.format_markdown_summary(results.read_report(tmp_path))
    assert 900_000 < len(text.encode()) < 1 << 20
    assert "ééé" in text
    assert text.count("<details>") == text.count("</details>")
    assert text.endswith("shows it all.*\n")


def test_timeline_omits_idle_gaps(tmp_path):
    FakeOutputDirectory(tmp_path).add_built_variant(CPU_AXES, start_offset=0, seconds=10)
    FakeOutputDirectory(tmp_path).add_built_variant(CUDA_AXES, start_offset=7 * 86400, seconds=30)
    build_timeline = timeline.create_timeline(results.read_report(tmp_path).results)
    assert (build_timeline.seconds, *build_timeline.gap_offsets) == pytest.approx((40, 10))


@given(
    st.lists(
        st.dictionaries(
            st.sampled_from(["python", "torch", "blas", "kind"]),
            st.sampled_from([f"3.{minor}" for minor in range(8, 22)]),
        ),
        min_size=1,
        max_size=60,
        unique_by=lambda axes: frozenset(axes.items()),
    )
)
def test_grid_has_one_cell_per_variant(rows):
    entries = [
        VariantReport(id=format_variant_id(axes), axes=axes, status="built") for axes in rows
    ]
    layout = grid.create_grid(BuildReport(project="", commits=[], results=entries, skipped=[]))
    cell_count = 0
    for row, cells in layout.rows.items():
        for column, cell in zip(layout.columns, cells, strict=True):
            headings = (
                dict(zip(layout.row_axes + layout.column_axes, row + column, strict=True))
                | layout.constant_axes
            )
            assert not cell or cell.axes == {axis: v for axis, v in headings.items() if v}
            cell_count += bool(cell)
    assert cell_count == len(rows)
    assert len(layout.columns) <= 12


def test_usage_errors_reported(tmp_path):
    result = run_manybuild("report", tmp_path / "absent")
    assert (result.returncode, "contains no build results" in result.stderr) == (2, True)
    FakeOutputDirectory(tmp_path).add_built_variant(CPU_AXES)
    assert "is a directory" in run_manybuild("report", tmp_path, "--html", tmp_path).stderr
    (tmp_path / "logs/cp312-cpu.json").write_text('{"version": 2}')
    assert "Upgrade manybuild" in run_manybuild("report", tmp_path).stderr


def test_compact_timeline_rows_do_not_overlap(tmp_path):
    build_timeline = timeline.create_timeline(
        results.read_report(create_large_output(tmp_path).path).results
    )
    assert (len(build_timeline.rows), sum(map(len, build_timeline.rows))) == (12, 197)
    for row in build_timeline.rows:
        assert all(a.start + a.seconds <= b.start for a, b in itertools.pairwise(row))
