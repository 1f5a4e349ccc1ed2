"""Parsers for compiler command lines."""
