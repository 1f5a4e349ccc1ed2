"""Compare the compatibility tables with the contents of the published packages.

Run `python -m scripts.check_facts [TABLE ...]` in the repository root. It prints one line for each
mismatch, each release missing from a table and each value that it could not check, and exits 1 on a
mismatch. Large packages are read member by member, with HTTP range requests.
"""
