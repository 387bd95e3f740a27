"""framejit: a JIT compiler for PyTorch that behaves as eager does, only faster."""

__version__ = "0.1.0"
