"""Drops whole-buffer copies by letting the two buffers share memory, so that updates happen in place.

A graph that fails must leave its inputs as they were. So an input is overwritten whole only after the last step that
can fail, and a part of it is overwritten earlier only once that part has been saved.
"""

from __future__ import annotations

from collections import defaultdict

import torch

from framejit.compiler import ops
from framejit.compiler.fusion import Group, single
from framejit.compiler.index import dot, product, var
from framejit.compiler.ir import Mode, Store
from framejit.compiler.layout import Layout, extent
from framejit.compiler.program import Loop, Program, RegionNode, viewed
from framejit.compiler.schedule import Buffer, Call, Kind


def share_memory(program: Program, groups: list[Group], must_undo: bool) -> tuple[list[Group], dict[Buffer, Buffer]]:
    """Gives the steps, and the home of each buffer that lives in another's memory.

    The inputs of a region's program are its state, which nothing sees after a failure, so it needs no undo.
    """
    if program.write_backs and must_undo:
        # Checks of the inputs themselves go first, so that fewer writes come before a step that can fail.
        groups = sorted(groups, key=lambda group: not (group.body and not group.needs and _can_fail(group)))
    return _Sharing(program, groups, must_undo).run()


def _copied(group: Group) -> Buffer | None:
    return group.loops[0].copies if group.body else None


def _can_fail(group: Group) -> bool:
    if isinstance(group.anchor, Call):
        return True  # if only for want of memory
    return isinstance(group.anchor, RegionNode) or any(loop.store is None for loop in group.loops)


class _Sharing:
    def __init__(self, program: Program, groups: list[Group], must_undo: bool) -> None:
        self.steps = groups + [single(node) for node in program.write_backs]
        self.first_write_back = len(groups)
        self.homes: dict[Buffer, Buffer] = {}
        self.kept = program.pinned | set(viewed(program.outputs))
        self.dropped: set[int] = set()
        self.saves: defaultdict[int, list[Group]] = defaultdict(list)
        failing = (number for number, step in enumerate(groups) if must_undo and _can_fail(step))
        self.last_failure = max(failing, default=-1)
        # By home, the numbers of the steps that touch it, in order.
        self.readers: defaultdict[Buffer, list[int]] = defaultdict(list)
        self.writers: defaultdict[Buffer, list[int]] = defaultdict(list)
        for number, step in enumerate(self.steps):
            for buffer in step.reads:
                self.readers[buffer].append(number)
            for buffer in step.writes:
                self.writers[buffer].append(number)

    def run(self) -> tuple[list[Group], dict[Buffer, Buffer]]:
        for number, step in enumerate(self.steps):
            if source := _copied(step):
                share = self._update_temporary if number < self.first_write_back else self._update_input
                share(number, source, step.writes[0])
        steps = []
        for number, step in enumerate(self.steps):
            steps += self.saves[number] + [step] * (number not in self.dropped)
        return steps, {buffer: self.home(buffer) for buffer in self.homes}

    def home(self, buffer: Buffer) -> Buffer:
        return self.home(self.homes[buffer]) if buffer in self.homes else buffer

    def _update_temporary(self, copy: int, source: Buffer, result: Buffer) -> None:
        """The copy starts `result`, which later steps update in part. Update `source` instead if it is dead."""
        home, updates = self.home(source), self.writers[result][1:]
        if home.kind is not Kind.ARENA or home in self.kept or not updates:
            return
        is_unchanged = all(writer < copy for writer in self.writers[home])  # another copy may have moved in
        if is_unchanged and self._may_overwrite(updates[0], source, result):
            self.dropped.add(copy)
            self.homes[result] = home
            self.writers[home] += updates
            self.readers[home] += self.readers[result]
            if result in self.kept:
                self.kept.add(home)

    def _update_input(self, copy: int, source: Buffer, destination: Buffer) -> None:
        """The copy gives an input its new value. Compute that in the input instead, if the old one is dead by then."""
        value = self.home(source)
        if value.kind is not Kind.ARENA or value in self.kept or destination in self.kept:
            return
        first, *updates = self.writers[value]
        if _copied(self.steps[first]) is destination and updates:
            can_be_saved = all(number > self.last_failure or self.steps[number].body for number in updates)
            if not (can_be_saved and self._may_overwrite(updates[0], destination, value)):
                return
            self.dropped.add(first)
            for number in updates:
                if number <= self.last_failure:
                    self._save_region(number, value, destination)
        elif first <= self.last_failure or not self._may_overwrite(first, destination, value):
            return
        self.dropped.add(copy)
        self.homes[value] = destination

    def _may_overwrite(self, number: int, old: Buffer, new: Buffer) -> bool:
        """Whether a step may write `new` over `old`: no later step reads that, and it reads only what it replaces."""
        readers, step = self.readers[self.home(old)], self.steps[number]
        if not readers or readers[-1] < number:
            return True
        if readers[-1] > number or step.anchor or step.body is None or step.body.width is not None:
            return False
        written = step.body.stores.get(new)
        return written is not None and step.body.loads.get(old) == {written}

    def _save_region(self, number: int, value: Buffer, destination: Buffer) -> None:
        """Before a step updates part of an input, note the addresses that it will write and what they hold."""
        for loop in self.steps[number].loops:
            if loop.store and self.home(loop.store.target) is value:
                self.saves[number] += _undo_log(loop, loop.store, destination)


def _undo_log(update: Loop, store: Store, destination: Buffer) -> list[Group]:
    index = update.parallel + update.reduced
    sizes, strides, _ = Layout.dense([variable.size for variable in index], destination.dtype)
    old, where = (
        Buffer(f"{store.target}_{name}", Kind.ARENA, dtype, destination.device, sizes, strides)
        for name, dtype in (("old", destination.dtype), ("where", torch.int64))
    )
    saved = {old: ops.load(destination, store.address), where: ops.index(store.address)}
    save = [
        single(Loop(index, (), Store(log, dot(index, strides), value), update.device, ("save",)))
        for log, value in saved.items()
    ]
    entry = var("entry", product(sizes))
    address = ops.indirect(ops.load(where, entry), extent(destination.sizes, destination.strides))
    restore = Store(destination, address, ops.load(old, entry), Mode.SCATTER)
    save[-1].undo = single(Loop((), (entry,), restore, update.device, ("restore",)))
    return save
