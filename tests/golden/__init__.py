"""Golden tests of the `--json` output and of the formats that users store."""
