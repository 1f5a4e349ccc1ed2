"""The command-line entry point."""

import argparse
import sys
import tomllib
from collections.abc import Callable
from pathlib import Path

from . import __doc__ as description
from . import cuda, nvidia, python, rocm, torch
from .report import CheckReport, Table

DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "src/manybuild/compat/data"
CHECKS: dict[str, Callable[[Table, CheckReport], None]] = {
    "python": python.check_python_table,
    "cuda": cuda.check_cuda_table,
    "nvidia": nvidia.check_nvidia_table,
    "rocm": rocm.check_rocm_table,
    "torch": torch.check_torch_table,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="check_facts", description=description)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(CHECKS))
    parser.add_argument(
        "--data", type=Path, default=DATA_DIRECTORY, help="the directory of the TOML tables"
    )
    args = parser.parse_args()
    if unknown_names := [name for name in args.tables if name not in CHECKS]:
        parser.error(f"no table {unknown_names[0]!r}: choose from {', '.join(CHECKS)}")
    try:
        tables = {
            name: tomllib.loads((args.data / f"{name}.toml").read_text())[name]
            for name in args.tables or CHECKS
        }
    except (OSError, KeyError, tomllib.TOMLDecodeError) as error:
        parser.error(f"cannot read the tables in {args.data}: {error}")

    report = CheckReport()
    for name, table in tables.items():
        with report.catch_fetch_errors(name):
            CHECKS[name](table, report)
    print(report.format_summary())
    return 1 if report.counts["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
