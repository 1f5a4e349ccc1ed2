"""Benchmark manybuild against the serial loop that cibuildwheel runs, on real projects."""
