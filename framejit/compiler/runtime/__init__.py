"""Turns a schedule into a callable: `loader` writes a blueprint, which links to a program for the launcher in C."""

import struct

import torch

from framejit.compiler.runtime import _launcher
from framejit.support import interrupts
from framejit.torch_internals import native, profiler

_launcher.connect(
    struct.pack("4P", *native.threading_addresses()),
    struct.pack("3P", *native.allocation_addresses()),
    struct.pack("2P", *native.key_guard_addresses()),
    torch.get_num_threads,
    interrupts.deliver,
    vars(torch.autograd.profiler),
    profiler.ENABLED_FLAG,
    profiler.FastRange,
)
