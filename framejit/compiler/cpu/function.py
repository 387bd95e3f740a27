"""The calling convention of generated code, seen from inside. `runtime/runs.h` is the other side.

A kernel is `void kernel(struct Worker *)`. The worker holds its arguments, its thread's number and scratch memory. The
launcher first calls a kernel only to ask what it needs (see `reserve`), and then runs it on one thread or on every
thread of the pool, with a barrier before the next kernel. Helpers and routines get the worker too, and then parameters
of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from framejit.compiler.cpu.builder import F64, I32, I64, PTR, Int, LlvmBuilder, LlvmValue, Operand, Type
from framejit.compiler.cpu.target import Target

ENTRY = "kernel"

# The 8-byte fields of `struct Worker`, in order.
_THREAD, _THREADS, _PRIVATE, _SHARED, _BARRIER, _ERROR, _WORK, _PRIVATE_BYTES, _SHARED_BYTES, _SLOTS, _ARGUMENTS = (
    range(11)
)


class Routine(NamedTuple):
    """A function compiled once per target and shared by all kernels. Its name must tell all that `write` depends on."""

    name: str
    parameters: Sequence[Type]
    write: Callable[[KernelFunction], None]


class KernelFunction(LlvmBuilder):
    def __init__(self, target: Target, name: str = ENTRY, parameters: Sequence[Type] = ()) -> None:
        super().__init__(target)
        self.address = LlvmValue(self, PTR, f'@"{name}"')
        self.parameters = [LlvmValue(self, type, f"%parameter{position}") for position, type in enumerate(parameters)]
        self._helpers: list[KernelFunction] = []
        self._routines: dict[str, Routine] = {}
        self._arguments: set[int] = set()
        self._worker = LlvmValue(self, PTR, "%worker")
        self.thread = self._field(_THREAD)
        self.threads = self._field(_THREADS)
        self._slots = self._field(_SLOTS, PTR)
        self._slot_numbers = self._field(_ARGUMENTS, PTR)
        self.prologue, self.lines = self.lines, []

    def _field(self, position: int, type: Type = I64) -> LlvmValue:
        return self.load(self._worker, type, position)

    def argument(self, position: int, type: Type = PTR) -> LlvmValue:
        """One of the kernel's arguments, as PTR, I64 or F64. It is read on entry, so it can be used anywhere."""
        assert type in (PTR, I64, F64)
        name = f"%argument{position}"
        if position not in self._arguments:
            self._arguments.add(position)
            self.prologue += [
                f"  {name}.entry = getelementptr {I32}, {self._slot_numbers}, i64 {position}",
                f"  {name}.slot = load {I32}, ptr {name}.entry",
                f"  {name}.address = getelementptr {I64}, {self._slots}, {I32} {name}.slot",
                f"  {name} = load {type}, ptr {name}.address",
            ]
        return LlvmValue(self, type, name)

    def reserve(self, work: Int, private_bytes: Int = 0, shared_bytes: Int = 0) -> tuple[LlvmValue, LlvmValue]:
        """State the kernel's needs, and get its thread's scratch memory and the scratch memory of all threads.

        Every kernel calls this once, before it touches any tensor. The needs may depend on arguments and on `threads`.
        `work` counts elements, as eager does: below 32,768 the kernel runs alone, and with none it does not run.
        Scratch memory is aligned to a cache line and holds anything.
        """
        asking = self.thread < 0
        with self.when(asking):
            for field, need in ((_WORK, work), (_PRIVATE_BYTES, private_bytes), (_SHARED_BYTES, shared_bytes)):
                self.store(self.value(need), self._worker, field)
        self.return_if(asking)
        return self._field(_PRIVATE, PTR), self._field(_SHARED, PTR)

    def share(self, count: Int) -> tuple[LlvmValue, LlvmValue]:
        """This thread's part of `range(count)`, as start and stop. Parts are in thread order and may be empty."""
        return self.thread * count // self.threads, (self.thread + 1) * count // self.threads

    def barrier(self) -> None:
        """Wait for the kernel's other threads. All of them must get here."""
        with self.when(self.threads > 1):
            self.invoke(self._field(_BARRIER, PTR))

    def variable(self, first: Int) -> LlvmValue:
        """The address of an I64 on the stack, which is set here."""
        self.store(self.value(first), address := self.stack(I64.bytes))
        return address

    def fail_if(self, failed: LlvmValue, code: int) -> None:
        """Report an error if any lane of `failed` is set. The kernel runs on, so it must stay within bounds."""
        with self.when(self.any(failed), rare=True):
            self.store(self.constant(code), self._worker, _ERROR)

    def helper(self, parameters: Sequence[Type] = ()) -> KernelFunction:
        """A new function in the same module, to be called at its `address`."""
        name = f"{self.address.name[2:-1]}.{len(self._helpers)}"
        self._helpers.append(KernelFunction(self.target, name, parameters))
        return self._helpers[-1]

    def routine(self, routine: Routine) -> LlvmValue:
        """The address of a shared routine."""
        self._routines[routine.name] = routine
        parameters = ", ".join(map(str, [PTR, *routine.parameters]))
        self.declarations[routine.name] = f'declare void @"{routine.name}"({parameters})'
        return LlvmValue(self, PTR, f'@"{routine.name}"')

    def invoke(self, address: LlvmValue, *arguments: Operand) -> None:
        """Call a helper or a routine. Python ints are passed as I64."""
        values = [self._worker, *map(self.value, arguments)]
        self.lines.append(f"  call void {address.name}({', '.join(map(str, values))})")

    def _family(self) -> Iterator[KernelFunction]:
        yield self
        for helper in self._helpers:
            yield from helper._family()

    def routines(self) -> dict[str, Routine]:
        """The routines that the module must be linked to."""
        return {name: routine for function in self._family() for name, routine in function._routines.items()}

    def module(self) -> str:
        """The finished LLVM module."""
        width = 8 * self.target.vector_bytes
        attributes = f'nounwind "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"'
        attributes += f' "tune-cpu"="{self.target.tuned_for}"'
        lines, declarations = [], {}
        for function in self._family():
            linkage = "" if function is self else "internal "
            parameters = ", ".join(map(str, [self._worker, *function.parameters]))
            lines += [f"define {linkage}void {function.address.name}({parameters}) {attributes} {{", "entry:"]
            lines += [*function.prologue, *function.lines, "  ret void", "}"]
            declarations.update(function.declarations)
        return "\n".join([*lines, *declarations.values(), ""])
