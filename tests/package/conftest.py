from support.binary_factory import binary_factory

__all__ = ["binary_factory"]
