"""The serialization format of cache entries: zstd-compressed MessagePack."""

from contextlib import suppress

import msgspec
import zstandard


def encode_entry(entry: object) -> bytes:
    compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
    return compressor.compress(msgspec.msgpack.encode(entry))


def decode_entry[T](encoded_entry: bytes, entry_type: type[T]) -> T | None:
    """Decode `encoded_entry` as `entry_type`, or return None if it is corrupted."""
    with suppress(zstandard.ZstdError, msgspec.DecodeError):
        decompressor = zstandard.ZstdDecompressor().decompressobj()
        content = decompressor.decompress(encoded_entry)
        return msgspec.msgpack.decode(content, type=entry_type) if decompressor.eof else None
    return None
