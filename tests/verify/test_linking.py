import shutil

from support.binary_factory import (
    EXTENSION_FILE_NAME,
    MODULE_SOURCE,
    PLAIN_SOURCE,
    create_tar_bytes,
    list_finding_causes,
    verify_artifact,
)

CALLER_SOURCE = f"int answer(void); int call(void) {{ return answer(); }} {MODULE_SOURCE}"
LIBRARY_MISSING_CAUSES = ["shared-library-missing"]


def test_library_must_be_on_rpath_or_from_requirement(binary_factory):
    helper = binary_factory.compile_source(name="libhelper.so.1")
    module_without_rpath = binary_factory.compile_source(CALLER_SOURCE, helper)
    create_wheel, create_conda = binary_factory.create_wheel, binary_factory.create_conda_package
    wheel_files = {EXTENSION_FILE_NAME: module_without_rpath}
    conda_files = {"lib/a.so": module_without_rpath}
    for path, settings, expected in [
        (create_wheel(wheel_files), None, LIBRARY_MISSING_CAUSES),
        (create_wheel(wheel_files, requires=["numpy"]), None, LIBRARY_MISSING_CAUSES),
        (create_wheel(wheel_files, requires=["libhelper"]), None, []),
        (create_wheel(wheel_files), 'package.exclude = ["libhelper.so*"]', []),
        (create_conda(conda_files, depends=["libgcc >=13"]), None, LIBRARY_MISSING_CAUSES),
        (create_conda(conda_files, depends=["anything"]), None, []),
    ]:
        assert list_finding_causes(path, settings) == expected, path

    bundled_files = {EXTENSION_FILE_NAME: module_without_rpath, "lib/libhelper.so.1": helper}
    assert (
        "not on the RPATH"
        in verify_artifact(binary_factory.create_wheel(bundled_files)).findings[0].evidence
    )
    assert (
        list_finding_causes(
            binary_factory.create_wheel(bundled_files | {"pre.py": "ctypes.CDLL(helper)"})
        )
        == []
    )
    module_with_rpath = binary_factory.compile_source(
        CALLER_SOURCE, helper, "-Wl,-rpath,$ORIGIN/lib"
    )
    assert (
        list_finding_causes(
            binary_factory.create_wheel(bundled_files | {EXTENSION_FILE_NAME: module_with_rpath})
        )
        == []
    )
    assert (
        list_finding_causes(
            binary_factory.create_wheel(
                {"tiny-1.0.data/platlib/a.so": module_with_rpath, "lib/libhelper.so.1": helper}
            )
        )
        == []
    )
    files = {
        "t/a.so": module_with_rpath,
        "t/lib/libhelper.so.1": ("real.so",),
        "t/lib/real.so": helper,
    }
    report = verify_artifact(binary_factory.write_file("t.tar", create_tar_bytes(files)))
    assert report.findings == report.warnings == []


def test_undefined_symbol_fails(binary_factory):
    wheel = binary_factory.create_wheel(
        {EXTENSION_FILE_NAME: binary_factory.compile_source(CALLER_SOURCE)}
    )
    (finding,) = verify_artifact(wheel).findings
    assert (finding.cause, finding.evidence) == (
        "unresolved-symbol",
        f"{EXTENSION_FILE_NAME} imports answer, which no library defines",
    )
    assert list_finding_causes(wheel, 'verify.symbols = ["ans*"]') == []


def test_interpreter_libc_and_driver_symbols_are_allowed(binary_factory):
    source = """
        double cos(double); void PyErr_Clear(void); void optional(void) __attribute__((weak));
        void *uses[] = {cos, PyErr_Clear, optional};
    """
    assert (
        list_finding_causes(
            binary_factory.create_wheel(
                {EXTENSION_FILE_NAME: binary_factory.compile_source(source + MODULE_SOURCE)}
            )
        )
        == []
    )
    stub = binary_factory.get_cuda_library_directory() / "stubs/libcuda.so"
    driver_client = binary_factory.compile_source("int cuInit(int); void *use = cuInit;", stub)
    assert list_finding_causes(
        binary_factory.create_wheel({"a.so": driver_client}, stem="tiny_cu12-1.0"), None
    ) == ["gpu-code-missing"]
    assert list_finding_causes(binary_factory.create_wheel({"a.so": driver_client})) == []


def test_symbols_resolved_against_installed_torch(binary_factory, tmp_path):
    declaration_template = "namespace c10 { void check(const std::string &)BODY }\n"
    (torch_lib_directory := tmp_path / "site/torch/lib").mkdir(parents=True)
    shutil.copy(
        binary_factory.compile_cxx(
            declaration_template.replace("BODY", "{}"), "cxx11", name="libc10.so"
        ),
        torch_lib_directory,
    )
    source = declaration_template.replace("BODY", ";") + 'void use() { c10::check(""); }'

    def create_ops_wheel(abi, stem="tiny-1.0", requires=("torch",)):
        library = binary_factory.compile_cxx(source, abi, torch_lib_directory / "libc10.so")
        return binary_factory.create_wheel({"tiny/ops.so": library}, stem=stem, requires=requires)

    assert list_finding_causes(create_ops_wheel("cxx11"), environment_root=tmp_path / "site") == []
    assert list_finding_causes(create_ops_wheel("cxx11", requires=())) == LIBRARY_MISSING_CAUSES
    (finding,) = verify_artifact(
        create_ops_wheel("pre-cxx11"), environment_root=tmp_path / "site"
    ).findings
    assert "imports _ZN3c105checkERKSs" in finding.evidence
    assert "torch's" in finding.fix
    assert list_finding_causes(create_ops_wheel("pre-cxx11", stem="tiny-1.0+torch2.9")) == [
        "cxx11-abi-mismatch"
    ]


def test_bundled_driver_or_torch_fails(binary_factory):
    stub = binary_factory.get_cuda_library_directory() / "stubs/libcuda.so"
    for name in ("tiny.libs/libcuda-0123abcd.so.1", "tiny/renamed.bin"):
        assert list_finding_causes(binary_factory.create_wheel({name: stub})) == ["driver-bundled"]
    files = {"lib/libc10.so": binary_factory.compile_source(name="libc10.so")}
    assert list_finding_causes(binary_factory.create_wheel(files)) == ["torch-bundled"]
    assert list_finding_causes(binary_factory.create_wheel(files, stem="torch-2.9")) == []
    assert (
        list_finding_causes(binary_factory.create_wheel(files), "verify.bundled-torch = true") == []
    )


def test_build_host_rpath_fails(binary_factory):
    def compile_with_rpath(path):
        return binary_factory.compile_source(PLAIN_SOURCE, f"-Wl,-rpath,{path}")

    for path in ("/home/me/build/lib", "build/lib", "$ORIGIN::/usr/lib"):
        assert list_finding_causes(compile_with_rpath(path)) == ["search-path-left"], path
    assert list_finding_causes(compile_with_rpath("$ORIGIN/../lib:/usr/lib64")) == []
    report = verify_artifact(compile_with_rpath("/usr/local/cuda/lib64"))
    assert (report.findings, len(report.warnings)) == ([], 1)
    wheel = binary_factory.create_wheel({"a.so": compile_with_rpath("/opt/vendor/lib")})
    assert list_finding_causes(wheel, 'verify.search-paths = ["/opt/vendor/*"]') == []
    assert list_finding_causes(wheel, 'verify.vendored = ["a.so"]') == []
    assert (
        list_finding_causes(
            binary_factory.create_conda_package(
                {"lib/a.so": compile_with_rpath("/b/_h_env_placehold_placehold/lib")}
            )
        )
        == []
    )


def test_cxx_runtime_may_be_indirect_dependency(binary_factory):
    inner_library = binary_factory.compile_cxx(
        "std::string text() { return {}; }", "cxx11", name="libinner.so"
    )
    object_file = binary_factory.compile_cxx(
        "int *fresh() { return new int; }", "cxx11", name="outer.o"
    )
    outer_library = binary_factory.compile_source(
        "", object_file, inner_library, "-Wl,-rpath,$ORIGIN"
    )
    report = verify_artifact(
        binary_factory.create_wheel({"outer.so": outer_library, "libinner.so": inner_library})
    )
    assert report.findings == report.warnings == []
    assert list_finding_causes(
        binary_factory.create_wheel({"outer.so": binary_factory.compile_source("", object_file)})
    ) == ["unresolved-symbol"]
    sanitized_library = binary_factory.compile_source(
        "", object_file, "-fsanitize=address", language="c++"
    )
    assert (
        list_finding_causes(
            binary_factory.create_wheel(
                {"outer.so": sanitized_library}, tags="py3-none-linux_x86_64"
            )
        )
        == []
    )
