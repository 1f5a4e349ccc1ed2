"""Verify an artifact against its recipe or its name, and determine the systems it runs on."""
