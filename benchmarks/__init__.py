"""Times framejit beside eager, torch.compile and ONNX Runtime: `python -m benchmarks --help`."""
