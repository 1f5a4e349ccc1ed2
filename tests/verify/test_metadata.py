import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.binary_factory import list_finding_causes, verify_artifact

FILES = {"tiny.py": "answer = 42"}
DIST_INFO = "tiny-1.0.dist-info"


@pytest.mark.parametrize(
    ("old", "new", "evidence"),
    [
        ("1.0", "1.0+openblas", "METADATA specifies tiny 1.0"),
        ("tiny", "tiny_fast", f"the directory {DIST_INFO} specifies tiny 1.0"),
        ("2_28", "2_17", "WHEEL has cp312-cp312-manylinux_2_28_x86_64"),
        ("-cp312-cp312", "", "Invalid wheel filename"),
    ],
)
def test_renamed_wheel_fails(archive_factory, old, new, evidence):
    wheel = archive_factory.create_wheel(FILES)
    assert list_finding_causes(wheel) == []
    findings = verify_artifact(wheel.rename(wheel.with_name(wheel.name.replace(old, new)))).findings
    assert {finding.cause for finding in findings} == {"metadata-mismatch"}
    assert any(evidence in finding.evidence for finding in findings)


@pytest.mark.parametrize(
    ("change", "evidence"),
    [
        ({"tiny.py": "answer = 43"}, "RECORD has a different hash or size for tiny.py"),
        ({"tiny.py": None}, "RECORD lists tiny.py, which is not in the archive"),
        ({"more.py": ""}, "RECORD does not list more.py"),
        ({f"{DIST_INFO}/RECORD": None}, "the wheel has no RECORD"),
        ({f"{DIST_INFO}/RECORD": "tiny.py"}, "RECORD is not a list of paths, hashes and sizes"),
    ],
)
def test_wheel_modified_after_packing_fails(archive_factory, change, evidence):
    (finding,) = verify_artifact(archive_factory.create_wheel(FILES, modifications=change)).findings
    assert (finding.cause, finding.evidence) == ("record-mismatch", evidence)


@pytest.mark.parametrize("suffix", [".conda", ".tar.bz2"])
def test_renamed_or_modified_conda_package_fails(archive_factory, suffix):
    package = archive_factory.create_conda_package(FILES, suffix=suffix)
    assert list_finding_causes(package) == []
    assert list_finding_causes(package.rename(package.with_name(f"tiny-2.0-h0_0{suffix}"))) == [
        "metadata-mismatch"
    ]
    assert list_finding_causes(
        archive_factory.create_conda_package(FILES, suffix=suffix, modifications={"tiny.py": ""})
    ) == ["record-mismatch"]


def test_label_and_max_size_checks(archive_factory):
    wheel = archive_factory.create_wheel(FILES)
    assert list_finding_causes(wheel, 'matrix.blas = ["mkl"]') == ["metadata-mismatch"]
    size = wheel.stat().st_size
    assert list_finding_causes(wheel, f"package.max-size = {size}") == []
    assert list_finding_causes(wheel, f'package.max-size = "{(size - 1) / 1024} KiB"') == [
        "artifact-too-large"
    ]


def test_arbitrary_metadata_gives_findings(archive_factory):
    lines = st.text('Tag:Name Vrsio-,=.25_é"\n\0', max_size=40) | st.binary(max_size=20)

    @settings(max_examples=60)
    @given(st.sampled_from(["METADATA", "WHEEL", "RECORD"]), st.sampled_from(["", "Tag: "]), lines)
    def check_metadata(name, prefix, text):
        content = prefix.encode() + (text if isinstance(text, bytes) else text.encode())
        assert "record-mismatch" in list_finding_causes(
            archive_factory.create_wheel(FILES, modifications={f"{DIST_INFO}/{name}": content})
        )

    check_metadata()
