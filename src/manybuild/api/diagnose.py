"""Find the causes of a failure in a build log."""

import logging
from pathlib import Path

from manybuild.diagnose import analyze
from manybuild.diagnose.log_reader import open_log
from manybuild.errors import Finding

_logger = logging.getLogger(__name__)


def diagnose_log(path: str | Path) -> tuple[Finding, ...]:
    """Return the findings of the log at `path`, root cause first; empty if nothing failed.

    Logs of any build tool are accepted, also gzip-compressed or UTF-16. `-` is standard input.
    """
    _logger.info("analyzing %s", path)
    with open_log(str(path)) as stream:
        return tuple(analyze.diagnose_log(stream))
