"""Run C++ from a new compiler on the oldest system that its manylinux tag supports."""

import shutil
import subprocess

import pytest
from support import conda_tools

LIBRARY_SOURCE = r"""
#include <charconv>
#include <condition_variable>
#include <filesystem>
#include <fstream>
#include <future>
#include <iomanip>
#include <iostream>
#include <memory>
#include <random>
#include <regex>
#include <sstream>
#include <thread>

namespace fs = std::filesystem;
#define CHECK(condition) if (!(condition)) return __LINE__

extern "C" int answer() {
  std::stringstream stream;
  stream << std::setw(5) << 12 << ' ' << 2.5 << " word rest";
  int number; double real; char word[16];
  stream >> number >> real >> word;
  stream.ignore(100, 'r');
  CHECK(stream && number == 12 && real == 2.5 && std::string(word) == "word");

  auto task = std::async(std::launch::async, [] { throw std::runtime_error("thrown"); });
  try { task.get(); CHECK(false); } catch (const std::runtime_error& error) {
    CHECK(std::string(error.what()) == "thrown");
  }
  std::mutex mutex; std::condition_variable changed; bool done = false;
  std::thread worker([&] { std::lock_guard lock(mutex); done = true; changed.notify_one(); });
  { std::unique_lock lock(mutex); changed.wait(lock, [&] { return done; }); }
  worker.join();

  fs::create_directories("a/b");
  std::ofstream(fs::path("a") / "b" / "file") << 123;
  CHECK(fs::file_size("a/b/file") == 3);
  try { (void)fs::file_size("absent"); CHECK(false); } catch (const fs::filesystem_error& error) {
    CHECK(error.code() == std::errc::no_such_file_or_directory);
  }

  char text[16];
  CHECK(std::string(text, std::to_chars(text, text + 16, 0.25).ptr) == "0.25");
  CHECK(std::regex_match("abc12", std::regex("[a-z]+\\d+")));
  std::random_device()();
  std::cout << "printed " << 1.5 << std::endl;
  return 0;
}
"""
# Bind lazily, because Python's symbols are absent. Symbol versions are still checked at load time.
LOADER_SOURCE = r"""
#include <dlfcn.h>
#include <stdio.h>
int main(int count, char **arguments) {
  void *library = dlopen(arguments[1], RTLD_LAZY);
  if (!library) return puts(dlerror()), 255;
  return ((int (*)(void))dlsym(library, "answer"))();
}
"""


def run_with_glibc(glibc, library, directory):
    sysroot_prefix = conda_tools.install_conda_packages(
        "gcc_impl_linux-64 14.*", f"sysroot_linux-64 {glibc}.*"
    )
    cxx_runtime_directory = (
        conda_tools.install_conda_packages("libstdcxx-ng 8.*", "libgcc-ng 8.*") / "lib"
    )
    (directory / "loader.c").write_text(LOADER_SOURCE)
    gcc = sysroot_prefix / "bin/x86_64-conda-linux-gnu-gcc"
    subprocess.run([gcc, "loader.c", "-o", "loader", "-ldl", "-pthread"], cwd=directory, check=True)
    libc_directory = sysroot_prefix / "x86_64-conda-linux-gnu/sysroot/lib64"
    loader_command = [
        libc_directory / "ld-linux-x86-64.so.2",
        "--library-path",
        f"{libc_directory}:{cxx_runtime_directory}",
    ]
    # Without --inhibit-rpath, the loader executable's RPATH would load the new runtime.
    command = [*loader_command, "--inhibit-rpath", "", "./loader", library]
    return subprocess.run(
        command, cwd=directory, env={"LD_DEBUG": "libs"}, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("compiler", "glibc", "abi"),
    [("gcc-14", "2.28", "cxx11"), ("gcc-13", "2.28", "pre-cxx11"), ("gcc-14", "2.17", "cxx11")],
)
def test_cxx_runs_on_min_glibc(project_with_toolchains, tmp_path, compiler, glibc, abi):
    extra_cmake = "target_link_libraries(tiny PRIVATE pthread)"
    variant = (
        project_with_toolchains.write_cmake_project(
            {"library.cpp": LIBRARY_SOURCE}, extra_cmake=extra_cmake
        )
        .write_config(f"""
            matrix.abi = ["{abi}"]
            toolchain = {{ compiler = "{compiler}", glibc = "{glibc}" }}
            build.cxx-standard = 20
        """)
        .build_single_variant()
    )
    assert f"manylinux_{glibc.replace('.', '_')}_x86_64" in variant.wheel.name
    assert variant.answer == 0
    result = run_with_glibc(glibc, variant.extract_binary(tmp_path), tmp_path)
    assert (result.returncode, result.stdout) == (0, "printed 1.5\n")
    loaded_paths = [
        line.split()[-1] for line in result.stderr.splitlines() if "calling init:" in line
    ]
    assert any("sysroot/lib64/libc.so" in path for path in loaded_paths)
    if glibc == "2.28":
        (libstdcxx_path,) = (path for path in loaded_paths if "libstdc++" in path)
        # gcc 8's version.
        assert (tmp_path / libstdcxx_path).resolve().name == "libstdc++.so.6.0.25"


LEVELDB_SOURCE = r"""
#include <leveldb/db.h>
extern "C" int answer() {
  leveldb::DB *db;
  leveldb::Options options;
  options.create_if_missing = true;
  if (!leveldb::DB::Open(options, "db", &db).ok()) return 1;
  db->Put({}, "key", "value");
  db->CompactRange(nullptr, nullptr);  // It waits for a thread, through a symbol of gcc 12.
  std::string value;
  db->Get({}, "key", &value);
  delete db;
  return value != "value";
}
"""


def test_bundled_conda_cxx_library_runs_on_min_glibc(project_with_toolchains, tmp_path):
    project_with_toolchains.write_cmake_project(
        {"db.cpp": LEVELDB_SOURCE}, extra_cmake="target_link_libraries(tiny PRIVATE leveldb)"
    )
    variant = project_with_toolchains.write_config(
        'toolchain.packages = ["leveldb"]'
    ).build_single_variant()
    assert (variant.answer, "manylinux_2_28" in variant.wheel.name) == (0, True)
    members = variant.read_wheel_members()
    assert b"pkg:conda/leveldb@" in members["tiny-1.0.dist-info/sboms/manybuild.cdx.json"]
    assert any("libcxxadditions" in name for name in members)
    assert any("bundled/libstdcxx-devel" in name for name in members)
    assert variant["findings"] == []
    shutil.unpack_archive(variant.wheel, tmp_path / "wheel", "zip")
    result = run_with_glibc("2.28", next(tmp_path.glob("wheel/tiny.*.so")), tmp_path)
    assert (result.returncode, result.stdout) == (0, "")

    failed_variant = project_with_toolchains.build_single_variant(
        "--set", 'toolchain.glibc="2.17"', status=1
    )
    assert failed_variant["findings"][0]["cause"] == "libstdcxx-too-old"


def test_glibc_2_34_baseline(project_with_toolchains):
    project_with_toolchains.write_cmake_project({"library.cpp": LIBRARY_SOURCE}).write_config(
        'toolchain.glibc = "2.34"'
    )
    variant = project_with_toolchains.build_single_variant()
    assert (variant.answer, "manylinux_2_34" in variant.wheel.name) == (0, True)
