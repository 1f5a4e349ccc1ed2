from support.binary_factory import archive_factory, binary_factory

__all__ = ["archive_factory", "binary_factory"]
