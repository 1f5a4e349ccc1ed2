"""Parsers for archives, ELF files and GPU code."""
