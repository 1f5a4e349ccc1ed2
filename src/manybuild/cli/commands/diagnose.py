"""`manybuild diagnose`"""

import argparse

from manybuild import api
from manybuild.cli import formatting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "log", metavar="LOG", help="a log from any build tool, or - for standard input"
    )


def run_command(arguments: argparse.Namespace) -> int:
    findings = api.diagnose_log(arguments.log)
    if arguments.json:
        formatting.print_json({"findings": findings})
        return 0
    blocks = (
        "\n".join(api.format_finding(finding, "also" if index else "cause"))
        for index, finding in enumerate(findings)
    )
    print("\n\n".join(blocks) or "The log shows no failure.")
    return 0
