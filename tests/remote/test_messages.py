import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from manybuild.errors import ManybuildError
from manybuild.remote.dask_client import get_worker_cache_url, is_secure_address
from manybuild.remote.protocol import ErrorMessage, LogChunk, MessageReader, encode_message


@given(st.lists(st.tuples(st.binary(), st.binary()), max_size=5), st.integers(1, 200))
def test_stream_decoding_independent_of_chunk_size(contents, size):
    sent_messages = []
    for name, payload in contents:
        sent_messages += [
            (ErrorMessage.from_exception(ManybuildError(os.fsdecode(name))), b""),
            (LogChunk("v"), payload),
        ]
    stream, reader = b"".join(encode_message(*pair) for pair in sent_messages), MessageReader()
    chunks = (stream[start : start + size] for start in range(0, len(stream), size))
    assert [pair for chunk in chunks for pair in reader.decode_chunk(chunk)] == sent_messages


def test_unexpected_text_in_stream_is_reported():
    with pytest.raises(ManybuildError, match="Welcome to this image"):
        list(MessageReader().decode_chunk(b"Welcome to this image\n"))


@pytest.mark.parametrize(
    ("address", "is_secure"),
    [
        ("tls://scheduler.invalid:8786", True),
        ("127.0.0.1:8786", True),
        ("tcp://localhost:8786", True),
        ("tcp://[::1]:8786", True),
        ("tcp://scheduler.invalid:8786", False),
        ("ws://192.0.2.1:8786", False),
    ],
)
def test_secure_address_detection(address, is_secure):
    assert is_secure_address(address) == is_secure


@pytest.mark.parametrize(
    ("url", "expected_modes"),
    [
        ("redis://cache.invalid", {True, False}),
        ("s3://bucket/objects", {True, False}),
        ("redis://:secret@cache.invalid", {True}),
        ("redis://cache.invalid?password=secret", {True}),
        ("some/directory", set()),
        ("file:///some/directory", set()),
        ("unix:///some/socket", set()),
    ],
)
def test_shared_cache_url_forwarding(url, expected_modes):
    assert {
        is_secure for is_secure in (True, False) if get_worker_cache_url(url, is_secure=is_secure)
    } == expected_modes
