"""Every feature that a generated project can have."""

from reuse.features import assembler, cmake, cuda, options, precompiled, preprocessor

FEATURES = (
    *preprocessor.FEATURES,
    *options.FEATURES,
    *assembler.FEATURES,
    *precompiled.FEATURES,
    *cmake.FEATURES,
    *cuda.FEATURES,
)
