import io
import json

from support.projects import run_manybuild

from manybuild.diff import logs

FIRST_LOG = """
-- The CXX compiler identification is GNU, at /usr/bin/c++ - skipped
+ cmake -GNinja -DUSE_CUDA:BOOL=ON '-DCMAKE_CXX_FLAGS=-O2 -fPIC' -D BLAS=mkl /tmp/src
[1/2] /usr/bin/c++ -I/tmp/pip-build-env-a1b2c3d4/include -std=c++17 -MF a.d -o a.o -c a.cpp
"""
SECOND_LOG = """
2026-03-01T10:20:30Z cmake -DBLAS=mkl -DUSE_CUDA=ON \\
2026-03-01T10:20:30Z   -DCMAKE_CXX_FLAGS="-fPIC -D_GLIBCXX_USE_CXX11_ABI=1 -O2" -G Ninja /other
cmake --build . -j 4
cd b && x86_64-linux-gnu-g++-12 -std=c++14 -I/tmp/pip-build-env-zz9y8x7w/include -c b.cpp -o b.o
"""


def test_diff_ignores_order_and_volatile_paths(tmp_path):
    (tmp_path / "a.log").write_text(FIRST_LOG)
    (tmp_path / "b.log").write_text(SECOND_LOG)
    changes = json.loads(run_manybuild("diff", "a.log", "b.log", "--json", cwd=tmp_path).stdout)
    assert [(c["key"], c["removed"], c["added"]) for c in changes["changes"]] == [
        ("C++", ["-std=c++17"], ["-std=c++14"]),
        ("cmake", [], ["-DCMAKE_CXX_FLAGS=-D_GLIBCXX_USE_CXX11_ABI=1"]),
    ]


def test_options_keep_their_values():
    log = b"nvcc -c a.cu -gencode arch=compute_80,code=sm_80\ncl /c /O2 /Fob.obj b.c\ncc a.o -lm"
    assert logs.describe_log(io.BytesIO(log)) == {
        "nvcc": {"-gencode=arch=compute_80,code=sm_80"},
        "C++": {"/O2"},
        "C (linking)": {"-lm"},
    }


def test_log_without_commands_is_rejected(tmp_path):
    (tmp_path / "a.log").write_text("Building CXX object a.o\n")
    result = run_manybuild("diff", "a.log", "a.log", cwd=tmp_path)
    assert result.returncode == 2
    assert "VERBOSE=1" in result.stderr
