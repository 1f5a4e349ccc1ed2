"""Packaging preserves appended data, LTO code, and a single instance of each library."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from auditwheel.elfutils import elf_find_versioned_symbols
from elftools.elf.elffile import ELFFile
from support.binary_factory import PLAIN_SOURCE, _get_toolchain, list_finding_causes

from manybuild.backends import install_prefix
from manybuild.binary import artifact, elf
from manybuild.errors import ManybuildError
from manybuild.package import forwarder, rpath, sbom, soname_aliases, strip

SOURCES = {
    "counter.c": """
        #include <dlfcn.h>
        #include <omp.h>
        static int count;
        int increment(void) { return count += omp_get_max_threads() > 0; }
        int open_plugin(void) { return !!dlsym(dlopen("libxxhash.so.0", RTLD_NOW), "XXH32"); }
    """,
    "addon.c": "int increment(); int increment_twice() { return increment(), increment(); }",
    "plugin.c": "int NAME(void) { return 1; }",
    "tool.c": """
        #include <stdio.h>
        int increment_twice(void), open_plugin(void);
        int main(void) {
            char payload[8] = "";
            FILE *file = fopen("/proc/self/exe", "r");
            fseek(file, -7, SEEK_END);
            fread(payload, 1, 7, file);
            printf("%s %d %d\\n", payload, increment_twice(), open_plugin());
        }
    """,
}
BUILD_PREFIX_SCRIPT = """
    LIB="$MANYBUILD_PREFIX/lib"; mkdir -p "$LIB" "$MANYBUILD_PREFIX/bin" png jpeg
    $CC -shared -fPIC -fopenmp counter.c -ldl -Wl,-hlibcounter.so.1 -o "$LIB/libcounter.so.1.2"
    ln -s libcounter.so.1.2 "$LIB/libcounter.so.1"; ln -s libcounter.so.1 "$LIB/libcounter.so"
    $CC -shared -fPIC addon.c -L"$LIB" -lcounter -o "$LIB/libaddon.so"
    $CC tool.c -L"$LIB" -laddon -lcounter -Wl,-rpath,"$LIB" -o "$MANYBUILD_PREFIX/bin/tool"
    printf PAYLOAD >> "$MANYBUILD_PREFIX/bin/tool"
    $CC -flto -g -c -DNAME=optimized plugin.c; gcc-ar rcs "$LIB/liblto.a" plugin.o
    for name in png jpeg; do $CC -shared -fPIC -DNAME=$name plugin.c -o $name/plugin.so; done
    cp "$(pkg-config --variable=libdir libzstd)/libzstd.so.1" "$LIB"
"""
LOAD_BY_TWO_NAMES_SCRIPT = """
import ctypes, sys
addon, counter = (ctypes.CDLL(f"{sys.argv[1]}/lib{name}.so") for name in ("addon", "counter"))
print(addon.increment_twice(), counter.increment())
"""


def capture_output(*command):
    return subprocess.check_output(command, text=True, env={})


def test_all_outputs_preserve_installed_files(project_with_toolchains, binary_factory, tmp_path):
    settings = f"""
        toolchain.packages = ["xxhash", "zstd"]
        build.command = '''{BUILD_PREFIX_SCRIPT}'''
        test.command = '"$(find "$MANYBUILD_PREFIX" -path "*/bin/tool")"'
        [package]
        name = "tiny"
        version = "1"
        outputs = ["archive", "conda", "wheel"]
        contents = ["*/plugin.so"]
        bundle = ["libxxhash.so.0"]
    """
    (project_with_toolchains.directory / "pyproject.toml").unlink()
    variant = project_with_toolchains.write_files(
        SOURCES | {"manybuild.toml": settings}
    ).build_single_variant()
    assert variant.log.count("\nPAYLOAD 2 1\n") == 3
    assert variant["findings"] == []
    with zipfile.ZipFile(variant.wheel) as wheel:
        wheel.extractall(tmp_path / "wheel")
    archive = variant.extract_archive(tmp_path)
    for directory in (archive / "lib", tmp_path / "wheel/tiny/lib"):
        assert capture_output(sys.executable, "-c", LOAD_BY_TWO_NAMES_SCRIPT, directory) == "2 3\n"
        assert sorted(p.parent.name for p in directory.glob("*/plugin.so")) == ["jpeg", "png"]
    consumer = "int optimized(void); int use(void) { return optimized(); }"
    binary_factory.compile_source(consumer, "-flto", "-g", "-Wl,-zdefs", archive / "lib/liblto.a")

    expected_packages = {
        ".whl": "libgomp xxhash zstd",
        ".gz": "libgomp xxhash zstd",
        ".conda": "zstd",
    }
    for suffix, expected in expected_packages.items():
        libraries = sbom.list_bundled_libraries(
            artifact.read_artifact(variant.get_artifact(suffix))
        )
        assert sorted(library.package.split()[0] for library in libraries) == expected.split()
        assert all(library.license and library.has_license_text for library in libraries)
    texts = [path.read_text() for path in archive.glob("share/tiny/licenses/bundled/libgomp/*")]
    titles = sorted(text.strip().partition("\n")[0] for text in texts)
    assert titles == ["GCC RUNTIME LIBRARY EXCEPTION", "GNU GENERAL PUBLIC LICENSE"]
    index = json.loads(
        artifact.read_artifact(variant.get_artifact(".conda")).metadata["info/index.json"]
    )
    assert any(spec.startswith("xxhash ") for spec in index["depends"])

    summary = project_with_toolchains.run_command("build").stdout
    assert "up-to-date" in summary
    assert all(
        name in summary for name in ("libgomp.so.1", "GPL-3.0", "libxxhash.so", "libzstd.so")
    )


def test_unmatched_bundle_pattern_fails(project_with_toolchains):
    settings = """
        build.command = '$CC -shared core.c -Wl,--no-as-needed -lm -o "$MANYBUILD_PREFIX/a.so"'
        package = { name = "tiny", version = "1", bundle = ["librocblas.so*", "libtypo.so.1"] }
    """
    (project_with_toolchains.directory / "pyproject.toml").unlink()
    variant = project_with_toolchains.write_files(
        {"core.c": PLAIN_SOURCE, "manybuild.toml": settings}
    ).build_single_variant(status=1)
    (finding,) = variant["findings"]
    assert finding["cause"] == "bundle-unmatched"
    assert "libtypo.so.1" in finding["evidence"]


BUILD_WHEEL_SCRIPT = """
    D=w/tiny-1.data; mkdir -p $D/scripts $D/purelib/tiny w/tiny-1.dist-info
    $CC -shared -fPIC -fopenmp counter.c -ldl -Wl,-soname,libcounter.so.1 -o libcounter.so
    cp libcounter.so $D/purelib/tiny; cp libcounter.so $D/purelib/tiny/libcounter.so.1
    mkdir -p $D/$ADDON_DIRECTORY
    $CC -shared -fPIC -fopenmp addon.c -L. -lcounter -Wl,--no-as-needed -lxxhash \\
        -o $D/$ADDON_DIRECTORY/libaddon.so
    $CC tool.c -L. -L$D/$ADDON_DIRECTORY -laddon -lcounter -o $D/scripts/tool
    printf PAYLOAD >> $D/scripts/tool
    cd w
    printf 'Metadata-Version: 2.1\\nName: tiny\\nVersion: 1\\n' > tiny-1.dist-info/METADATA
    printf 'Wheel-Version: 1.0\\nRoot-Is-Purelib: false\\nTag: py3-none-linux_x86_64\\n' \\
        > tiny-1.dist-info/WHEEL
    python -m zipfile -c "$MANYBUILD_PREFIX/tiny-1-py3-none-linux_x86_64.whl" *
"""


@pytest.mark.parametrize(
    ("addon_directory", "outputs"), [("data/lib", ["wheel", "conda"]), ("platlib/tiny", ["wheel"])]
)
def test_binaries_work_in_all_wheel_data_directories(
    project_with_toolchains, tmp_path, addon_directory, outputs
):
    """The wheel is built for one Python version, and installed by pip for another."""
    sources = SOURCES | {"tool.c": SOURCES["tool.c"].replace(", open_plugin());", ", 1);")}
    variant = (
        project_with_toolchains.write_files(sources)
        .write_config(f"""
        toolchain.packages = ["xxhash"]
        package.outputs = {json.dumps(outputs)}
        build.env.ADDON_DIRECTORY = "{addon_directory}"
        build.command = '''{BUILD_WHEEL_SCRIPT}'''
    """)
        .build_single_variant()
    )
    environment = tmp_path / "venv"
    capture_output(sys.executable, "-m", "venv", "--without-pip", environment)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python", "--isolated"]
    capture_output(
        *pip, "install", "--no-index", "--no-compile", "--disable-pip-version-check", variant.wheel
    )
    assert capture_output(environment / "bin/tool") == "PAYLOAD 2 1\n"
    assert [list_finding_causes(Path(path)) for path in variant["artifacts"]] == [[]] * len(outputs)
    if "conda" in outputs:
        binaries = {
            b.path: b for b in artifact.read_artifact(variant.get_artifact(".conda")).binaries
        }
        assert "$ORIGIN/../lib/python3.14/site-packages/tiny" in binaries["bin/tool"].rpaths
    has_data = addon_directory == "data/lib"
    assert bool(elf.read_dynamic_section(environment / "bin/tool")) == has_data
    (xxhash,) = (name for name in variant.read_wheel_members() if "/libxxhash-" in name)
    assert xxhash.startswith("tiny-1.data/data/lib/" if has_data else "tiny.libs/")
    (alias,) = environment.glob("lib/*/site-packages/tiny/libcounter.so")
    assert elf.read_dynamic_section(alias).needed == ["$ORIGIN/libcounter.so.1"]


def test_forwarder_links_and_loads_like_symlink(binary_factory, tmp_path):
    source = "int count; __thread int local = 5; int increment(void) { return ++count; }"
    version_script = binary_factory.write_file(
        "versions.map", "V1 { global: count; local; increment; local: *; };"
    )
    target = binary_factory.compile_source(
        source, f"-Wl,--version-script={version_script}", name="libcounter.so.1"
    )
    (alias := target.with_name("libcounter.so")).symlink_to(target)
    forwarder.write_forwarder(alias, target)
    with alias.open("rb") as file:
        assert list(elf_find_versioned_symbols(ELFFile(file))) == []
    source = """
        extern int count, increment(void);
        extern __thread int local;
        int increment_twice(void) { increment(); increment(); return count + local; }
    """
    options = [f"-L{target.parent}", "-lcounter", f"-Wl,-zdefs,-rpath,{target.parent}"]
    addon = binary_factory.compile_source(source, *options, name="libaddon.so")
    assert "libcounter.so.1" in elf.read_dynamic_section(addon).needed
    assert elf.read_property(addon, elf.ElfFile.read_required_versions)["libcounter.so.1"] == ["V1"]
    subprocess.run([_get_toolchain("").compiler.binutils["strip"], alias], check=True)
    addon.rename(target.with_name(addon.name))
    assert capture_output(sys.executable, "-c", LOAD_BY_TWO_NAMES_SCRIPT, target.parent) == "7 3\n"


def test_aliases_with_duplicate_soname_load_correct_library(binary_factory, tmp_path):
    alias_paths = [tmp_path / "wheel" / name / "libkernel.so" for name in ("cpu", "gpu")]
    for value, alias in enumerate(alias_paths):
        library = binary_factory.compile_source(
            f"int get_value(void) {{ return {value}; }}", name="libkernel.so.1"
        )
        alias.parent.mkdir(parents=True)
        alias.symlink_to(library.rename(alias.with_name(library.name)))
        soname_aliases.replace_symlinks(alias.parent)  # Each is the root of a separate wheel.
        assert not alias.is_symlink()
    script = "import ctypes, sys; print([ctypes.CDLL(path).get_value() for path in sys.argv[1:]])"
    assert capture_output(sys.executable, "-c", script, *alias_paths) == "[0, 1]\n"


def test_only_alias_named_copies_become_symlinks(binary_factory):
    library = binary_factory.compile_source(name="libyaml-0.so.2")
    for name in ("libyaml.so", "libyaml-0.so.2.0.9", "libyaml-0-second.so"):
        library.with_name(name).write_bytes(library.read_bytes())
    library.with_name("libyaml.so.1").write_bytes(library.read_bytes()[:-1] + b"\1")
    soname_aliases.symlink_duplicates(library.parent)
    expected = dict.fromkeys(map(Path, ["libyaml.so", "libyaml-0.so.2.0.9"]), Path(library.name))
    assert soname_aliases.list_symlinks(library.parent) == expected


def test_rpath_keeps_linked_library_among_duplicates(binary_factory, tmp_path):
    root, library = tmp_path / "root", binary_factory.compile_source(name="libkernel.so")
    files = {f"lib/{name}/libkernel.so": library for name in ("avx", "sse")}
    for name in ("avx", "sse"):
        files[f"lib/uses_{name}.so"] = binary_factory.compile_source(
            "", library, f"-Wl,-rpath,/stage/lib/{name}"
        )
        files[f"lib/{name}/sibling.so"] = binary_factory.compile_source("", library)
    install_prefix.add_files([(source, Path(name)) for name, source in files.items()], root)
    rpath.make_rpaths_relative(root, rpath.find_binaries(root), _get_toolchain(""))
    for name in ("avx", "sse"):
        assert elf.read_dynamic_section(root / f"lib/uses_{name}.so").rpaths == [f"$ORIGIN/{name}"]
        assert elf.read_dynamic_section(root / f"lib/{name}/sibling.so").rpaths == ["$ORIGIN"]


def test_strip_skips_only_lto_objects(binary_factory):
    plain_object, lto_object = (
        binary_factory.compile_source(name="plain.o"),
        binary_factory.compile_source(PLAIN_SOURCE, "-flto", name="lto.o"),
    )
    bitcode = binary_factory.write_file("a_long_name_for_a_member.o", b"BC\xc0\xde" + bytes(60))
    long_name = binary_factory.write_file("another_long_name_for_a_member.o", plain_object)
    padded_library = binary_factory.write_file(
        "padded.so", binary_factory.compile_source().read_bytes() + bytes(8)
    )
    assert not strip.get_strip_skip_reason(
        binary_factory.create_static_library(plain_object, long_name), is_linker_input=True
    )
    assert not strip.get_strip_skip_reason(padded_library, is_linker_input=False)
    for path in (
        lto_object,
        binary_factory.create_static_library(plain_object, lto_object),
        binary_factory.create_static_library(plain_object, bitcode),
    ):
        assert "LTO" in strip.get_strip_skip_reason(path, is_linker_input=True)


def test_file_collision_is_rejected(tmp_path):
    def add_files(contents):
        for name, content in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
        install_prefix.add_files(
            [(tmp_path / name, Path(name)) for name in contents], tmp_path / "prefix"
        )

    add_files({"a/libsame.so": "1", "b/libsame.so": "1", "a/lib/libx.so": "1"})
    assert sorted(os.listdir(tmp_path / "prefix/lib")) == ["libsame.so", "libx.so"]
    with pytest.raises(ManybuildError, match=r"a/include/x\.h and b/include/x\.h differ"):
        add_files({"a/include/x.h": "1", "b/include/x.h": "2"})
    with pytest.raises(ManybuildError, match=r"the build installed and c/libx\.so differ"):
        add_files({"c/libx.so": "2"})
    with pytest.raises(ManybuildError, match=r"both would be packaged as prefix/include/x\.h"):
        install_prefix.merge_directory(tmp_path / "b", tmp_path / "prefix")
