import pytest
from support.binary_factory import (
    EXTENSION_FILE_NAME,
    MODULE_SOURCE,
    PLAIN_SOURCE,
    create_tar_bytes,
    list_finding_causes,
    verify_artifact,
)

from manybuild.binary import artifact

API_SOURCE = "std::string greet(const std::string &name) { return name + name; }\n"
INTERNAL_SOURCE = (
    'extern "C" int NAME(const char *text) { return std::string(text).append(text).size(); }\n'
)
STEM_BY_ABI = {"cxx11": "tiny-1.0+cxx11", "pre-cxx11": "tiny-1.0+precxx11"}
FOR_BOTH_ABIS = pytest.mark.parametrize(
    ("abi", "other_abi"), [("cxx11", "pre-cxx11"), ("pre-cxx11", "cxx11")]
)
AARCH64_SETTING = 'matrix.arch = ["aarch64"]'


def read_cxx_abi(library):
    return artifact.read_artifact(library).binaries[0].cxx_abi


def list_causes_for_abi(binary_factory, abi, library, settings=None):
    return list_finding_causes(
        binary_factory.create_wheel({library.name: library}, stem=STEM_BY_ABI[abi]), settings
    )


@FOR_BOTH_ABIS
def test_abi_determined_by_exported_interface(binary_factory, abi, other_abi):
    third_party = binary_factory.compile_cxx(
        API_SOURCE + INTERNAL_SOURCE.replace("NAME", "third"), other_abi, name="third.o"
    )
    hidden_link_options = [
        binary_factory.create_static_library(third_party),
        "-Wl,--exclude-libs,ALL",
    ]
    calls = 'extern "C" int third(const char *); int call() { return third(""); }\n'
    library = binary_factory.compile_cxx(API_SOURCE + calls, abi, *hidden_link_options)
    assert set(artifact.read_artifact(library).binaries[0].abi_evidence.runtime) == {abi, other_abi}
    assert read_cxx_abi(library) == abi
    assert list_causes_for_abi(binary_factory, abi, library) == []
    assert list_causes_for_abi(binary_factory, other_abi, library) == ["cxx11-abi-mismatch"]
    exempt_settings = f'matrix.abi = ["{other_abi}"]\nverify.any-abi = ["libtiny.so"]'
    assert list_causes_for_abi(binary_factory, other_abi, library, exempt_settings) == []

    mixed_library = binary_factory.compile_cxx(API_SOURCE, abi, third_party)
    assert read_cxx_abi(mixed_library) == "mixed"
    assert list_causes_for_abi(binary_factory, abi, mixed_library) == ["cxx11-abi-mismatch"]
    # Nothing links against an extension module, so its exports are not evidence.
    assert (
        list_causes_for_abi(
            binary_factory,
            abi,
            binary_factory.compile_cxx(
                f'{API_SOURCE}extern "C" {MODULE_SOURCE}', abi, third_party, name="tiny.so"
            ),
        )
        == []
    )


@FOR_BOTH_ABIS
def test_abi_falls_back_to_standard_library_calls(binary_factory, abi, other_abi):
    source = INTERNAL_SOURCE.replace("NAME", "PyInit_tiny")
    module = binary_factory.compile_cxx(source, abi, name=EXTENSION_FILE_NAME)
    assert read_cxx_abi(module) == abi
    assert (
        list_causes_for_abi(binary_factory, abi, module),
        list_causes_for_abi(binary_factory, other_abi, module),
    ) == ([], ["cxx11-abi-mismatch"])


def test_static_libstdcxx_exports_are_ignored(binary_factory):
    stream = (
        "#include <sstream>\nint length() { std::ostringstream s; s << 1; return s.tellp(); }\n"
    )
    library = binary_factory.compile_cxx(API_SOURCE + stream, "pre-cxx11", "-static-libstdc++")
    assert any(
        "cxx11" in name
        for name in artifact.read_artifact(library, with_symbols=True).binaries[0].symbols.exported
    )
    assert read_cxx_abi(library) == "pre-cxx11"
    assert read_cxx_abi(binary_factory.compile_source()) == "none"


def test_architecture_mismatch_fails_except_for_helpers(binary_factory):
    arm, native = (
        binary_factory.compile_source(MODULE_SOURCE, settings=AARCH64_SETTING),
        binary_factory.compile_source(MODULE_SOURCE),
    )
    assert list_finding_causes(binary_factory.create_wheel({"libtiny.so": arm})) == [
        "architecture-mismatch"
    ]
    assert list_finding_causes(
        binary_factory.create_wheel({"tiny.so": arm, "libtiny.so": native})
    ) == ["architecture-mismatch"]
    assert (
        list_finding_causes(binary_factory.create_wheel({"tiny.so": native}), AARCH64_SETTING)
        == ["architecture-mismatch"] * 2
    )
    assert list_finding_causes(
        binary_factory.create_wheel({"tiny.so": native}, tags="py3-none-any")
    ) == ["architecture-mismatch"]
    archive = binary_factory.write_file(
        "tiny-1.0-linux-x86_64.tar.gz", create_tar_bytes({"t/lib/a.so": arm}, "w:gz")
    )
    assert list_finding_causes(archive) == ["architecture-mismatch"]

    helper_wheel = binary_factory.create_wheel({"tiny.so": native, "helpers/attach_arm.so": arm})
    assert [warning.cause for warning in verify_artifact(helper_wheel).warnings] == [
        "architecture-mismatch"
    ]
    assert (
        list_finding_causes(helper_wheel)
        == verify_artifact(helper_wheel, 'verify.vendored = ["helpers/*"]').warnings
        == []
    )


def test_required_version_exceeds_manylinux_tag(binary_factory):
    old_tags = "py3-none-manylinux2014_x86_64"
    getrandom_library = binary_factory.compile_source(
        "#include <sys/random.h>\nvoid *f = getrandom;"
    )
    (finding,) = verify_artifact(
        binary_factory.create_wheel({"a.so": getrandom_library}, tags=old_tags)
    ).findings
    assert finding.cause == "glibc-too-old"
    assert "glibc 2.17, which do not provide the GLIBC_2.25 that a.so requires" in finding.evidence
    assert (
        list_finding_causes(
            binary_factory.create_wheel(
                {"a.so": getrandom_library}, tags="py3-none-manylinux_2_25_x86_64"
            )
        )
        == []
    )
    assert list_finding_causes(
        binary_factory.create_wheel(
            {"a.so": getrandom_library}, tags="py3-none-musllinux_1_2_x86_64"
        )
    ) == ["glibc-too-old"]
    assert list_finding_causes(
        binary_factory.create_conda_package(
            {"lib/a.so": getrandom_library}, depends=["__glibc >=2.17,<3"]
        )
    ) == ["glibc-too-old"]
    archive = binary_factory.write_file(
        "tiny.tar.gz", create_tar_bytes({"t/lib/a.so": getrandom_library}, "w:gz")
    )
    assert list_finding_causes(archive, 'toolchain.glibc = "2.17"') == ["glibc-too-old"]

    cxx11_library = binary_factory.compile_cxx(API_SOURCE, "cxx11")
    assert list_finding_causes(
        binary_factory.create_wheel({"a.so": cxx11_library}, tags=old_tags)
    ) == ["libstdcxx-too-old"]
    assert (
        list_finding_causes(
            binary_factory.create_conda_package(
                {"lib/a.so": cxx11_library}, depends=["__glibc >=2.17"]
            )
        )
        == []
    )


def test_python_tags(binary_factory):
    module = binary_factory.compile_source(MODULE_SOURCE)
    for name, tags, expected in [
        (EXTENSION_FILE_NAME, "cp312-cp312", []),
        (EXTENSION_FILE_NAME, "cp313-cp313", ["python-tag-mismatch"]),
        (EXTENSION_FILE_NAME, "cp312-abi3", ["python-tag-mismatch"]),
        (EXTENSION_FILE_NAME, "py3-none", ["python-tag-mismatch"]),
        ("tiny.abi3.so", "cp313-cp313t", ["python-tag-mismatch"]),
        ("tiny.abi3.so", "cp313-cp313", []),
        ("other.cpython-311-x86_64-linux-gnu.so", "py3-none", []),  # It is not a module.
    ]:
        assert (
            list_finding_causes(
                binary_factory.create_wheel({name: module}, tags=f"{tags}-linux_x86_64")
            )
            == expected
        ), tags
    cp313_wheel = binary_factory.create_wheel({"tiny.so": module}, tags="cp313-cp313-linux_x86_64")
    assert list_finding_causes(cp313_wheel, "") == ["python-tag-mismatch"]
    conda = binary_factory.create_conda_package(
        {f"lib/{EXTENSION_FILE_NAME}": module}, depends=["python_abi 3.13.* *_cp313"]
    )
    assert list_finding_causes(conda) == ["python-tag-mismatch"]


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        ("PyLong_FromLong", None),
        ("PyFrame_GetBack", "PyFrame_GetBack, outside the stable ABI"),
        ("PyType_GetName", "PyType_GetName, which is stable from 3.11"),
    ],
)
def test_abi3(binary_factory, function, problem):
    module = binary_factory.compile_source(
        f"{MODULE_SOURCE} void {function}(); void *use = {function}; {PLAIN_SOURCE}"
    )
    findings = verify_artifact(
        binary_factory.create_wheel({"tiny.abi3.so": module}, tags="cp310-abi3-linux_x86_64")
    ).findings
    expected = [("abi3-violation", True)] if problem else []
    assert [(f.cause, problem in f.evidence) for f in findings] == expected


def test_abi3t(binary_factory):
    def list_causes(function, name="tiny.abi3t.so", tags="cp315-abi3.abi3t"):
        source = f"void {function}(); void *PyModExport_tiny(void) {{ return {function}; }}"
        return list_finding_causes(
            binary_factory.create_wheel(
                {name: binary_factory.compile_source(source)}, tags=f"{tags}-linux_x86_64"
            )
        )

    assert list_causes("PyModule_GetToken") == []
    assert list_causes("PyFrame_GetBack", tags="cp315-abi3t") == ["abi3-violation"]
    assert list_causes("PyModuleDef_Init") == ["abi3-violation"]
    assert list_causes("PyLong_FromLong", name="tiny.abi3.so") == ["python-tag-mismatch"]
    assert list_causes("PyLong_FromLong", tags="cp312-abi3") == ["python-tag-mismatch"]
