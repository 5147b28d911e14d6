"""Cuts a safe graph model into a *trunk*, which no draw changes, and the rest."""

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras

from bayesconv.engine.shortcuts import abreast, absorption
from bayesconv.engine.shortcuts.chains import Chain
from bayesconv.network import graph, structure, table
from bayesconv.network.graph import Graph, Step, entrance, replay
from bayesconv.utils.types import Tensors

Part = Callable[..., Tensors]


@dataclass(frozen=True)
class Split:
    """The network in two parts, with its steps joined into chains. Call it to run both."""

    trunk: Part
    rest: Part
    is_one_step: bool

    def __call__(self, x: Tensors, training: bool) -> Tensors:
        return self.rest(self.trunk(x, training=training), training=training)


def _handed_on(*values: Any, **_: Any) -> Any:
    return values


def _under(flags: dict[str, Any], step: Step) -> Step:
    """The step of a model that is called with these flags."""
    args, kwargs = step.arguments
    return step._replace(arguments=(args, flags | kwargs)) if step.takes_flags else step


def _flattened(steps: list[Step]) -> Iterator[Step]:
    """The steps, with those of any model among them in its place."""
    for step in steps:
        if not structure.is_graph(step.operation) or step.operation.activity_regularizer:
            yield step
            continue
        inner = graph.read(step.operation)
        yield Step(entrance(inner.model), step.arguments, inner.model.inputs)
        yield from _flattened([_under(step.flags, each) for each in inner.steps])
        yield Step(_handed_on, (tuple(inner.model.outputs), {}), step.outputs)


def _chained(steps: list[Step], outputs: list[Any]) -> list[Step]:
    """The steps, with each convolution and what can join it, in the same mode, as one."""
    readers = collections.Counter(map(id, outputs + [t for step in steps for t in step.inputs]))
    merged: dict[int, Step] = {}
    for step in steps:
        inputs, rank, chain = step.inputs, len(step.inputs[0].shape), None
        # A chain does not call its layers, and so would lose their penalties.
        is_free = not getattr(step.operation, "activity_regularizer", None)
        is_uniform = len({(t.shape, t.dtype) for t in inputs}) == 1
        flags = step.flags
        for source in (t for t in inputs if is_free and is_uniform and readers[id(t)] == 1):
            before = merged.get(id(source))
            if before is None or (step.takes_flags and step.flags != before.flags):
                continue
            if chain := absorption.joined(before.operation, step.operation, len(inputs), rank):
                flags = before.flags
                inputs = [*merged.pop(id(source)).inputs, *(t for t in inputs if t is not source)]
                break
        if chain is None and is_free and len(inputs) == 1:
            chain = absorption.begun(step.operation, rank)
        if chain:
            step = Step(chain, (tuple(inputs), flags), step.outputs)
        merged[id(step.outputs[0])] = step
    return list(merged.values())


def split(flow: Graph) -> Split | None:
    """The two parts of a graph whose steps are all safe, or None if they would gain nothing."""
    model, varying = flow.model, set[int]()
    fixed, steps = list[Step](), list[Step]()
    for step in _flattened(flow.steps):
        is_random = isinstance(step.operation, keras.Layer) and table.owners(step.operation)
        if is_random or any(id(t) in varying for t in step.inputs):
            varying.update(map(id, step.outputs))
            steps.append(step)
        else:
            fixed.append(step)
    read = [t for step in steps for t in step.inputs] + model.outputs
    border = list({id(t): t for t in read if id(t) not in varying}.values())
    plan = _chained(steps, model.outputs)
    chains = (step.operation for step in plan if isinstance(step.operation, Chain))
    if not fixed and all(chain.in_order == [chain.conv] for chain in chains):
        return None
    enter = entrance(model)
    trunk = partial(replay, _chained(fixed, border), model.inputs, border)
    rest = partial(replay, plan, border, model.output, call=abreast.call)
    is_one_step = sum(step.operation is not _handed_on for step in steps) == 1
    return Split(
        lambda x, **flags: trunk(enter(x), **flags),
        lambda x, **flags: abreast.folded(rest(x, **flags)),
        is_one_step,
    )
