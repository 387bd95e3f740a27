"""Run time: the autograd node that runs one stage of a compiled backward."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from framejit.aten.record import layouts, wrapped_forms
from framejit.aten.record.layouts import Form
from framejit.aten.run.rerun import OVERWRITTEN, SPENT, CallSnapshot, Gradients, InputsLost
from framejit.torch_internals import autograd_state, dispatch, wrappers
from framejit.torch_internals.tensor_layout import is_plain_gradient
from framejit.torch_internals.transforms import sample_by_sample

EVERYTHING = -1  # as a set of bits
Forms = tuple[Form | None, ...]  # of a stage's tangents; None for one that is missing or of no use


class Route(NamedTuple):
    """The part of a stage's backward that leads from some tangents to the gradients that are wanted."""

    backward: Callable[..., Gradients]  # from tangents, saved tensors and numbers to a gradient for each source
    interpreted: Callable[..., Gradients]  # the same by ATen's operators, which also take batched and dual tangents
    forms: Forms
    takes: Sequence[int]  # positions among the saved tensors
    watches: Sequence[int] = ()  # of those that must not have been written to
    freeing: frozenset[Any] = frozenset()  # eager's nodes on it that free their saved tensors
    spends: int = 0  # the same as bits


class Derivative(NamedTuple):
    """The backward from a stage's outputs to the visible tensors, compiled as a forward that has its own backward."""

    run: Callable[..., Gradients]  # from tangents, what each stage saved, stand-ins and the snapshot
    stages: Sequence[CompiledStage]  # the stage itself, and those that it passes hidden gradients to
    reads_saved: bool  # if not, it also works once the stages have been freed
    stand_in_count: int


@dataclass(eq=False, slots=True)
class CompiledStage:
    """Called as a step of the forward, it attaches one stage's backward to tensors that are already computed.

    The graph's tensors that the user can see have a bit each, and `wanted` is a set of these.
    """

    whole: Route
    # These two take `wanted`, the tangents' forms and the saved numbers. The second also takes which tangents need
    # gradients, and whether a rerun can take its place.
    route_towards: Callable[[int, Forms | None, Sequence[Any]], Route]
    derivative: Callable[[int, Forms, tuple[bool, ...], Sequence[Any], bool], Derivative | None]
    # Runs eagerly instead, from `wanted`, a snapshot and the tangents of the outputs that the user can see.
    eager_backward: Callable[[int, CallSnapshot | None, Gradients], Gradients]
    asked: dict[tuple[int, Forms | None], Route]  # the first answers of `route_towards`, if sizes are fixed
    bits: Sequence[int]  # of each source: zero for an intermediate of another stage
    spends: Collection[int]  # of the route to each source, if that uses saved tensors
    spent: int  # the nodes that a derivative inside the graph has already run
    forms: Sequence[Form]  # of the outputs
    devices: Sequence[torch.device]
    visible_count: int  # those outputs come first
    owns_outputs: bool  # none is a view, or is saved by a stage, which must not come to own its history
    saved_outputs: Sequence[int]  # the visible ones that the backward reads
    shared: Sequence[int]  # the positions of the saved tensors that the user has too
    live: Sequence[int]  # those of them that are read as they are by then, should `.data` have been assigned
    counts: tuple[int, int]  # of the saved tensors and numbers
    has_custom_function: bool  # which makes zeros of the gradients that it does not get
    has_wrappers: bool  # its gradients may be wrapper subclasses
    contents: Sequence[Any]  # of what it saves, by which a second recording of the graph is known to be the same

    def __call__(self, *values: Any) -> tuple[torch.Tensor, ...]:
        """Takes the sources of gradients, the outputs, and tensors, numbers, a snapshot and stand-ins to save."""
        outputs_at = len(self.bits)
        saved_at = outputs_at + len(self.forms)
        hooks = autograd_state.saved_tensor_hooks()
        hidden = _Saved(self, values[saved_at:], hooks), values[outputs_at:saved_at]
        if self.has_wrappers:
            hidden[0].rows = [wrappers.jagged_like(t) if t.is_nested else None for t in values[:outputs_at]]
        if hooks is None:
            return _apply_compiled(hidden, *values[:outputs_at])  # type: ignore[no-any-return]
        with dispatch.without_saved_tensor_hooks():
            return _apply_compiled(hidden, *values[:outputs_at])  # type: ignore[no-any-return]


class Ledger:
    """Which of eager's nodes would have freed their saved tensors, for one call of one stage.

    One backward pass may reach a node through several stages.
    """

    def __init__(self, nodes: frozenset[Any]) -> None:
        self.nodes = nodes
        self._freed_by: dict[Any, int] = {}

    def has_freed(self, nodes: frozenset[Any]) -> bool:
        now = autograd_state.current_backward_pass()
        return any(self._freed_by.get(node, now) != now for node in nodes)

    def note_freed(self, nodes: frozenset[Any]) -> None:
        self._freed_by.update(dict.fromkeys(nodes & self.nodes, autograd_state.current_backward_pass()))


class _Saved:
    """What one call keeps for one stage. Autograd would check and free every tensor, where a route needs a few."""

    rows: Sequence[Callable[[torch.Tensor], torch.Tensor] | None]  # makes the gradient of each source that is jagged

    def __init__(self, stage: CompiledStage, values: Sequence[Any], hooks: Any) -> None:
        tensor_count, number_count = stage.counts
        self.tensors = tensors = list(values[:tensor_count])
        self.numbers = values[tensor_count : tensor_count + number_count]
        self.history = values[tensor_count + number_count :]  # the snapshot and the stand-ins
        self.stage, self.spent, self.wanted = stage, stage.spent, EVERYTHING
        self.versions: dict[int, int] = {}
        self.unpack = None
        self.live: dict[int, torch.Tensor] = {}
        self.ledgers: Sequence[Ledger] = ()
        self.output: Callable[[], torch.Tensor | None] | None = None
        if hooks is None:
            for position in stage.whole.watches:
                self.versions[position] = autograd_state.saved_version(tensors[position])
            for position in stage.live:
                self.live[position] = tensors[position]
            for position in stage.shared:
                tensors[position] = tensors[position].detach()  # or assigning to `.data` could change its shape
        else:
            pack, self.unpack = hooks
            with torch.no_grad():
                self.tensors = [(pack(t), t.shape, t.stride(), t.dtype, t.device) for t in tensors]

    def check(self, route: Route) -> None:
        """Raises where eager's nodes on a route would."""
        if route.spends & self.spent or (self.ledgers and any(book.has_freed(route.freeing) for book in self.ledgers)):
            raise RuntimeError(SPENT)
        if self.tensors and self.versions:
            for position in route.watches:
                if autograd_state.saved_version(tensor := self.tensors[position]) != self.versions[position]:
                    raise RuntimeError(f"{OVERWRITTEN}: a tensor of shape {list(tensor.shape)}")

    def take(self, route: Route, positions: Sequence[int]) -> list[torch.Tensor]:
        """Some of the tensors, for a route that runs now. Frees them all if no other route can use them."""
        self.check(route)
        if self.live:
            self._follow_new_data(positions)
        tensors = list(map(self.tensors.__getitem__ if self.unpack is None else self._unpacked, positions))
        if not autograd_state.backward_keeps_graph():
            self.spent = spent = self.spent | route.spends
            for ledger in self.ledgers:
                ledger.note_freed(route.freeing)
            stage = self.stage
            if (route is stage.whole and 0 not in stage.spends) or all(path & spent for path in stage.spends):
                self.tensors, self.live = [], {}
                if spent or self.wanted == EVERYTHING or all(bit & self.wanted for bit in stage.bits if bit):
                    self.history = ()
        return tensors

    def peek(self) -> list[torch.Tensor]:
        """All the tensors. A checkpoint gives each back only once in a backward pass, so they stay unpacked."""
        if self.unpack is not None:
            self.tensors, self.unpack = list(map(self._unpacked, range(len(self.tensors)))), None
        self._follow_new_data(self.live)
        return self.tensors

    def _follow_new_data(self, positions: Iterable[int]) -> None:
        for position in positions:
            if (now := self.live.get(position)) is not None and not now.is_set_to(old := self.tensors[position]):
                self.tensors[position] = layouts.conformed(now.detach(), old.shape, old.stride(), old.dtype, old.device)

    def _unpacked(self, position: int) -> torch.Tensor:
        """Hooks may give a tensor back in another layout or dtype, which eager's operators would accept."""
        assert self.unpack is not None
        packed, *layout = self.tensors[position]
        return layouts.conformed(self.unpack(packed).detach(), *layout)

    def find_wanted(self, ctx: Any) -> int:
        """A stage with outputs has edges to all the visible tensors behind it, so it asks for the stages between."""
        if self.output is not None and ((output := self.output()) is None or not output.retains_grad):
            return EVERYTHING  # the node runs for the sake of its only source, since it is not for its output's
        sources = [(bit, node) for bit, (node, _) in zip(self.stage.bits, ctx.next_functions, strict=True) if node]
        if self.stage.visible_count:
            self.wanted = sum(bit for bit, node in sources if bit and autograd_state.backward_wants(node))
        for bit, node in sources:
            if not bit:
                node.saved.wanted = self.wanted
        return self.wanted


class Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: tuple[_Saved, Sequence[torch.Tensor]], *sources: torch.Tensor) -> tuple[Any, ...]:
        saved, values = hidden
        ctx.saved, stage = saved, saved.stage
        ctx.set_materialize_grads(False)
        outputs = tuple(values if stage.owns_outputs else map(torch.Tensor.detach, values))
        if stage.saved_outputs:  # only so can the backward get them with their history
            ctx.save_for_backward(*map(outputs.__getitem__, stage.saved_outputs))
        if len(sources) == stage.visible_count == 1:
            saved.output = weakref.ref(outputs[0])
        return outputs

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        saved: _Saved = ctx.saved
        stage = saved.stage
        if autograd_state.backward_wants_everything() or saved.find_wanted(ctx) == EVERYTHING:
            saved.wanted, route = EVERYTHING, stage.whole
        else:
            route = stage.route_towards(saved.wanted, None, saved.numbers)
        if stage.has_wrappers:
            with wrappers.without_overrides():
                return (None, *_wrapped_gradients(ctx, route, [*map(wrappers.arrived, tangents)], tangents))
        if not _are_ordinary(tangents):
            return (None, *_transformed_gradients(ctx, route, tangents))
        return (None, *_plain_gradients(ctx, route, tangents, stage.has_custom_function and stage.visible_count > 0))


_apply_compiled = autograd_state.bare_apply(Compiled)


def _are_ordinary(tangents: Gradients) -> bool:
    given = [tangent for tangent in tangents if tangent is not None]
    return not given or (all(map(is_plain_gradient, given)) and not autograd_state.backward_is_transformed())


def _plain_gradients(ctx: Any, route: Route, tangents: Gradients, always_runs: bool) -> Gradients:
    saved: _Saved = ctx.saved
    taken = []
    for tangent, form in zip(tangents, route.forms, strict=True):
        if form is not None:
            if tangent is None or not layouts.has_form(tangent, form):
                return _unexpected_gradients(ctx, route, tangents, always_runs)
            taken.append(tangent)
    return route.backward(*taken, *saved.take(route, route.takes), *saved.numbers)


def _unexpected_gradients(ctx: Any, route: Route, tangents: Gradients, always_runs: bool) -> Gradients:
    """Tangents are missing, or are laid out otherwise than the route expects."""
    saved: _Saved = ctx.saved
    forms = _forms(tangents, route.forms)
    if not always_runs and all(form is None for form in forms):
        saved.take(route, ())
        return [None] * len(saved.stage.bits)
    if forms != route.forms:
        route = saved.stage.route_towards(saved.wanted, forms, saved.numbers)
    tensors = saved.take(route, route.takes)
    return route.backward(*_laid_out(ctx, tangents, route.forms), *tensors, *saved.numbers)


def _wrapped_gradients(ctx: Any, route: Route, tangents: Gradients, as_given: Gradients) -> Gradients:
    """What compiled code cannot take comes from a rerun, which is possible only for the visible outputs."""
    saved: _Saved = ctx.saved
    count, history = saved.stage.visible_count, saved.history
    is_usual = all(wrapped_forms.can_take(tangent) for tangent in tangents if tangent is not None)
    is_usual = is_usual and not autograd_state.backward_is_transformed()
    if is_usual and (gradients := _gradients_of_parts(saved, route, tangents)) is not None:
        return gradients
    saved.check(route)
    hidden = _gradients_of_parts(saved, route, [*[None] * count, *tangents[count:]])
    if hidden is None:
        raise RuntimeError("framejit has no backward for these gradients of a tensor subclass: use backend='eager'")
    if all(tangent is None for tangent in tangents[:count]):
        return hidden
    return _summed(saved.stage.eager_backward(saved.wanted, history[0] if history else None, as_given[:count]), hidden)


def _gradients_of_parts(saved: _Saved, route: Route, tangents: Gradients) -> Gradients | None:
    forms = tuple(
        None if tangent is None or usual is None else wrapped_forms.form_of_real(tangent, usual)
        for tangent, usual in zip(tangents, route.forms, strict=True)
    )
    if all(form is None for form in forms):
        saved.take(route, ())
        return [None] * len(saved.stage.bits)
    if forms != route.forms:
        route = saved.stage.route_towards(saved.wanted, forms, saved.numbers)
        if not all(map(wrapped_forms.suits, forms, route.forms)):
            return None
    given = [pair for pair in zip(tangents, route.forms, strict=True) if pair[1] is not None]
    parts = [part for pair in given for part in wrapped_forms.laid_out(*pair)]  # type: ignore[arg-type]
    gradients = route.backward(*parts, *saved.take(route, route.takes), *saved.numbers)
    return [g if g is None or rows is None else rows(g) for g, rows in zip(gradients, saved.rows, strict=True)]


def _summed(some: Gradients, others: Gradients) -> Gradients:
    return [
        first if second is None else second if first is None else first + second
        for first, second in zip(some, others, strict=True)
    ]


def _transformed_gradients(ctx: Any, route: Route, tangents: Gradients) -> Gradients:
    """The gradients are to have a history, or are batched or dual. If they can, they skip the hidden stages."""
    saved: _Saved = ctx.saved
    count = saved.stage.visible_count
    saved.check(route)
    visible: Gradients | None = None
    if any(tangent is not None for tangent in tangents[:count]):
        visible = _with_history(ctx, tangents[:count]) or _from_rerun(ctx, tangents[:count])
    if visible is None:
        return _interpreted_gradients(ctx, route, tangents)
    if _are_ordinary(rest := [*[None] * count, *tangents[count:]]):
        return _summed(visible, _plain_gradients(ctx, route, rest, always_runs=False))
    return _summed(visible, _interpreted_gradients(ctx, route, rest))


def _from_rerun(ctx: Any, tangents: Gradients) -> Gradients | None:
    """None if the stage's own backward has to serve, or is the safer way because the inputs may have changed unseen."""
    saved: _Saved = ctx.saved
    snapshot, has_history = next(iter(saved.history), None), torch.is_grad_enabled()
    is_dense = all(tangent is None or tangent.layout is torch.strided for tangent in tangents)
    if snapshot is not None and not snapshot.is_safe and is_dense and not has_history:
        return None
    try:
        return saved.stage.eager_backward(saved.wanted, snapshot, tangents)
    except InputsLost:
        compiled = functools.partial(_with_history, ctx, can_rerun=False)
        return sample_by_sample(compiled, tangents) if has_history else None


def _interpreted_gradients(ctx: Any, route: Route, tangents: Gradients) -> Gradients:
    """The graph cannot run again. What the stage has saved is enough, unless that needs its history."""
    saved: _Saved = ctx.saved
    forms = tuple(None if tangent is None else form for tangent, form in zip(tangents, route.forms, strict=True))
    if forms != route.forms:
        route = saved.stage.route_towards(saved.wanted, forms, saved.numbers)
    if torch.is_grad_enabled() and route.takes:
        raise InputsLost(f"{OVERWRITTEN}.")
    dense = [tangent.to_dense() if tangent is not None and tangent.is_sparse else tangent for tangent in tangents]
    return route.interpreted(*_laid_out(ctx, dense, route.forms), *saved.take(route, route.takes), *saved.numbers)


def _with_history(ctx: Any, tangents: Gradients, can_rerun: bool = True) -> Gradients | None:
    """The gradients under `create_graph=True`, if compiled code can give them."""
    saved: _Saved = ctx.saved
    are_plain = all(tangent is None or is_plain_gradient(tangent) for tangent in tangents)
    if not (are_plain and autograd_state.backward_only_creates_graph()):
        return None
    forms = _forms(tangents, saved.stage.forms)
    needs = tuple(tangent is not None and tangent.requires_grad for tangent in tangents)
    if (derivative := saved.stage.derivative(saved.wanted, forms, needs, saved.numbers, can_rerun)) is None:
        return None
    behind = _saved_behind(ctx)
    values: list[Any] = []
    for stage in derivative.stages:
        if derivative.reads_saved and not (saved.history and len(behind[stage].tensors) == stage.counts[0]):
            return None  # an earlier backward has freed them
        values += behind[stage].peek() if derivative.reads_saved else [None] * stage.counts[0]
        values += behind[stage].numbers
    snapshot, *stand_ins = saved.history or [None]
    if derivative.reads_saved:
        stand_ins = [*snapshot.inputs, *stand_ins, *(ctx.saved_tensors if saved.stage.saved_outputs else ())]
    else:
        stand_ins = [None] * derivative.stand_in_count
    first_new = autograd_state.next_sequence_number()
    with autograd_state.without_autocast():
        gradients = derivative.run(*_laid_out(ctx, tangents, forms), *values, *stand_ins, snapshot)
    _share_ledgers([behind[stage] for stage in derivative.stages], gradients, first_new)
    return gradients


def _share_ledgers(earlier: Sequence[_Saved], gradients: Gradients, first_new: int) -> None:
    """The stages of a derivative stand for some of the same nodes as the earlier ones."""
    for saved in earlier:
        if not any(ledger.nodes is saved.stage.whole.freeing for ledger in saved.ledgers):
            saved.ledgers = [*saved.ledgers, Ledger(saved.stage.whole.freeing)]
    ledgers = list(dict.fromkeys(ledger for saved in earlier for ledger in saved.ledgers))
    for node in autograd_state.nodes_made_since(first_new, gradients):
        if type(getattr(node, "saved", None)) is _Saved:
            node.saved.ledgers = ledgers


def _saved_behind(ctx: Any) -> dict[CompiledStage, _Saved]:
    found, pending = {}, [ctx]
    while pending:
        if (stage := (node := pending.pop()).saved.stage) not in found:
            found[stage] = node.saved
            edges = zip(stage.bits, node.next_functions, strict=True)
            pending += [other for bit, (other, _) in edges if other and not bit]
    return found


def _forms(tangents: Gradients, expected: Sequence[Form | None]) -> Forms:
    return tuple(
        None if tangent is None or form is None else layouts.form_if_dense(tangent, form)
        for tangent, form in zip(tangents, expected, strict=False)
    )


def _laid_out(ctx: Any, tangents: Gradients, forms: Forms) -> list[torch.Tensor]:
    laid_out = []
    for index, (tangent, form) in enumerate(zip(tangents, forms, strict=True)):
        if form is not None:
            if tangent is None:
                sizes, dtype = autograd_state.gradient_shapes(ctx)[index]
                tangent = torch.zeros(sizes, dtype=dtype, device=ctx.saved.stage.devices[index])
            laid_out.append(layouts.in_order(tangent, list(form)))
    return laid_out
