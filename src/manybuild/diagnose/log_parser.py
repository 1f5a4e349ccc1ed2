"""Parse a log into rule matches and markers."""

from typing import IO

from msgspec import Struct

from manybuild.diagnose.matcher import LogLine, RuleMatch
from manybuild.diagnose.rule_database import (
    Marker,
    Rule,
    RuleDatabase,
    compile_alternatives,
    load_marker_patterns,
)
from manybuild.diagnose.scanner import LogScanner


class ParsedLog(Struct):
    matches: list[RuleMatch]
    markers: dict[Marker, list[int]]
    line_count: int
    excerpt_lines: list[LogLine]


def parse_log(stream: IO[bytes]) -> ParsedLog:
    rule_database = RuleDatabase()
    scanner = LogScanner(
        rule_database.literal_matcher,
        rule_database.failure_literals,
        rule_database.critical_literals,
    )
    benign_pattern = compile_alternatives(load_marker_patterns().benign)
    rule_matches: list[RuleMatch] = []
    markers: dict[Marker, list[int]] = {kind: [] for kind in load_marker_patterns().markers}
    for span in scanner.scan_spans(stream):
        line = LogLine(span, rule_database)
        has_rule_match = False
        for entry, match in rule_database.find_matches(line.text):
            if benign_pattern.search(line.text, max(match.start() - 200, 0), match.end() + 200):
                continue
            if not isinstance(entry, Rule):
                markers[entry].append(span.line_number)
            elif not has_rule_match and (rule_match := line.apply_rule(entry, match)):
                rule_matches.append(rule_match)
                has_rule_match = True
    return ParsedLog(
        rule_matches,
        markers,
        scanner.line_count,
        [LogLine(span, rule_database) for span in scanner.excerpt_spans],
    )
