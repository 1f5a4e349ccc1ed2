"""Compatibility data for CUDA, ROCm, Python and PyTorch releases."""
