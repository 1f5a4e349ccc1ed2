"""Every key that a recorded manybuild emitted is still emitted, with the same JSON type."""

from golden.key_paths import collect_key_paths, find_incompatibilities, read_key_paths
from golden.scenario import GOLDEN_DIRECTORY, run_scenario


def test_commands_and_files_keep_their_key_paths(toolchains, tmp_path):
    actual = collect_key_paths(run_scenario(tmp_path).documents)
    baseline_files = sorted(GOLDEN_DIRECTORY.glob("data/*/key_paths.tsv"))
    assert baseline_files
    messages = [
        f"{file.parent.name}: {message}"
        for file in baseline_files
        for message in find_incompatibilities(read_key_paths(file), actual)
    ]
    assert not messages, "\n".join(messages)


def test_comparison_accepts_only_additions():
    def compare_documents(before, after):
        return find_incompatibilities(*(collect_key_paths([("x", d)]) for d in (before, after)))

    original = {"files": [{"size": 1, "status": "built"}]}
    assert not compare_documents(
        original, {"files": [{"size": 2.5, "status": "built", "new": 1}], "a": 1}
    )
    assert compare_documents(original, {"files": [{"byte_count": 1, "status": "built"}]})
    assert compare_documents(original, {"files": [{"size": "1", "status": "built"}]})
    assert compare_documents(original, {"files": [{"size": 1, "status": "BUILT"}]})
    assert compare_documents({"error": None}, {})
