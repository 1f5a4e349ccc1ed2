"""Usage: python -m benchmarks.diagnosing. Compares `diagnose` with grep on 200 MB logs."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

LOG_SIZE_BYTES = 200_000_000
RUN_COUNT = 9
GREP_COMMAND = ["grep", "-ciE", "error:|fatal|undefined reference|killed|no space left"]
FAILURE_TEXT = "g++: fatal error: Killed signal terminated program cc1plus\nninja: build stopped\n"


def format_verbose_entry(index: int) -> str:
    """Return the output of one compile, with a warning for every fifth `index`."""
    text = (
        f"[{index}/900000] Building CXX object lib/CMakeFiles/core.dir/op_{index}.cpp.o\n"
        f"/usr/bin/c++ -DUSE_CUDA -DNDEBUG -I/src/include -isystem /usr/local/cuda/include -O3 "
        f"-std=gnu++17 -fPIC -Wall -Werror=format -MD -o op_{index}.cpp.o -c "
        f"/src/lib/op_{index}.cpp\n"
    )
    warning = (
        f"/src/lib/op_{index}.cpp:{index % 900}:7: warning: unused variable 'status' "
        "[-Wunused-variable]\n"
        f"  {index % 900} |   int status = check_error(result);\n      |       ^~~~~~\n"
    )
    return text + warning if index % 5 == 0 else text


def format_ci_entry(index: int) -> str:
    lines = format_verbose_entry(index).splitlines()
    return "".join(f"2026-03-01T10:20:30.{index:07}Z \x1b[32m{line}\x1b[0m\r\n" for line in lines)


def format_error_entry(index: int) -> str:
    location = f"/src/lib/op_{index}.cpp:{index % 900}:7"
    return f"{location}: error: no matching function for call to 'op_{index}()'\n"


LOG_GENERATORS: dict[str, Callable[[int], str]] = {
    "A verbose build with warnings": format_verbose_entry,
    "The same, with time stamps and colours": format_ci_entry,
    "Every line an error": format_error_entry,
    "One line": lambda index: format_verbose_entry(index).replace("\n", " "),
}


def write_log(path: Path, format_entry: Callable[[int], str]) -> None:
    with path.open("w", newline="") as file:
        start = 0
        while file.tell() < LOG_SIZE_BYTES:
            file.write("".join(map(format_entry, range(start, start := start + 1000))))
        file.write(FAILURE_TEXT)


def measure_command(command: list[str | Path]) -> tuple[float, int, bytes]:
    """Run `command`, and return its wall time in seconds, peak memory in kB, and stdout."""
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        output = child.stdout.read()
        usage = os.wait4(child.pid, 0)[2]
    return time.perf_counter() - start_time, usage.ru_maxrss, output


def main() -> None:
    print("| Log | grep | `diagnose` | Ratio | Peak memory |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory, "build.log")
        diagnose_command = [sys.executable, "-m", "manybuild", "diagnose", "--json", log]
        # Use cached bytecode, as an installed package does.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = directory
        for name, format_entry in LOG_GENERATORS.items():
            write_log(log, format_entry)
            pairs = [
                (measure_command([*GREP_COMMAND, log]), measure_command(diagnose_command))
                for _ in range(RUN_COUNT)
            ]
            grep_seconds, seconds = (
                statistics.median(pair[tool_index][0] for pair in pairs) for tool_index in (0, 1)
            )
            _, peak_kilobytes, output = pairs[-1][1]
            assert json.loads(output)["findings"][0]["cause"] == "out-of-memory"
            cells = [
                name,
                f"{grep_seconds:.2f} s",
                f"{seconds:.2f} s",
                f"{seconds / grep_seconds:.1f}x",
            ]
            print(f"| {' | '.join(cells)} | {peak_kilobytes / 1000:.0f} MB |")


if __name__ == "__main__":
    main()
