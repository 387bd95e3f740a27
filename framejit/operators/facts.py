"""The record of one operator: what its schema and tags do not say. Every default is the safe answer."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

Arguments = Callable[[str], Any]  # gives a call's argument by its name in the schema, or None
Condition = bool | Callable[[Arguments], bool]


class Cost(enum.Enum):
    FILL = enum.auto()  # reads no tensor
    ELEMENTWISE = enum.auto()  # cheaper to compute again than to save
    ORDINARY = enum.auto()
    HEAVY = enum.auto()  # a matrix product or the like, which reads its operands from memory many times


class Facts(NamedTuple):
    fails: Condition = True  # it can raise for some data, although sizes, dtypes and constants are right
    cost: Cost = Cost.ORDINARY
    capturable: Condition = False  # on a GPU it never waits or reads memory from the host, so a CUDA graph can hold it
    same_on_gpu: Condition = False  # its results there have the sizes, strides and dtypes that they have on the CPU
    takes_cpu_scalar: bool = False  # beside a tensor on a GPU, either operand may be a CPU tensor with no dims
    takes_zeros: bool = False  # its backward gives the same for a gradient of zeros as for a missing one
    linear_in: tuple[tuple[int, ...], ...] = ()  # the positions of each group of arguments, taken together
    # Called with a function that infers an operator's result, then with the operator's arguments. It states with
    # `torch._check` what eager requires of sizes and numbers, where FakeTensor lets symbolic ones pass.
    precondition: Callable[..., None] | None = None
    # Takes the operator's arguments and makes an empty result, where FakeTensor's own rule is wrong or fixes sizes.
    empty_result: Callable[..., Any] | None = None

    # Corrections to the schema and the tags. None leaves the answer to them.
    writes: tuple[str, ...] = ()  # arguments that it overwrites too, unless `training` is False
    draws: bool | None = None  # from a random generator
    sized_by_data: Condition | None = None
    is_view: bool = False
    reads_offset: bool = False  # its result depends on where a tensor lies in its storage
    numbers_give_size: bool = False

    irreversible: bool = False  # it has an effect outside its arguments and results
    about_memory: bool = False  # its result describes a tensor's real memory, or it replaces that
    chooses_attention: bool = False  # it reads torch's switches for attention kernels
    vectors_flag: tuple[str, int] | None = None  # it can turn off all results but the one at this position
    checks_phase: Condition = False  # its backward refuses a loss that depends on the phase of complex vectors
