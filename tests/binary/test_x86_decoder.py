"""Detect instruction set extensions in machine code."""

import random

import pytest

from manybuild.binary import x86_decoder

pytestmark = pytest.mark.skipif(not x86_decoder.is_decoder_available(), reason="needs iced-x86")

VFMADD = bytes.fromhex("c4e27598c2")  # vfmadd132ps %ymm2, %ymm1, %ymm0
TZCNT = bytes.fromhex("f30fbcc7")  # rep bsf %edi, %eax
PADDING = b"\x90" * 256


def test_detects_fma_and_treats_tzcnt_as_baseline():
    assert x86_decoder.find_extensions([TZCNT, VFMADD]) == ("fma",)


def test_embedded_data_table_not_decoded():
    table = random.Random(0).randbytes(1 << 18)
    assert x86_decoder.find_extensions([VFMADD + PADDING + table + PADDING]) == ("fma",)
