"""Kernels for NVIDIA GPUs: the loop IR as Triton source, launched through the CUDA driver. See docs/gpu.md."""
