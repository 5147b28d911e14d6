"""Cuts a safe graph model into a *trunk*, which no draw changes, and the rest."""

import collections
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import keras

from bayesconv.engine.shortcuts import absorption
from bayesconv.network import table
from bayesconv.network.graph import Graph, Step, entrance, replay
from bayesconv.utils.types import Tensors

Part = Callable[..., Tensors]


class Split(NamedTuple):
    """`rest(trunk(x, training=False), training=False)` is the network at inference."""

    trunk: Part
    rest: Part
    is_one_step: bool


def _absorbing(steps: list[Step], outputs: list[Any], in_trunk: bool) -> list[Step]:
    """The steps, with each convolution and what can join it as one."""
    readers = collections.Counter(map(id, outputs + [t for step in steps for t in step.inputs]))
    merged: dict[int, Step] = {}
    for step in steps:
        if chain := absorption.begun(step.operation, in_trunk=in_trunk):
            step = Step(chain, (tuple(step.inputs), {}), step.outputs)
        is_uniform = len({(t.shape, t.dtype) for t in step.inputs}) == 1
        for source in (t for t in step.inputs if is_uniform and readers[id(t)] == 1):
            before, count = merged.get(id(source)), len(step.inputs)
            if before and (chain := absorption.joined(before.operation, step.operation, count)):
                del merged[id(source)]
                others = (t for t in step.inputs if t is not source)
                step = Step(chain, ((*before.inputs, *others), {}), step.outputs)
                break
        merged[id(step.outputs[0])] = step
    return list(merged.values())


def split(graph: Graph) -> Split | None:
    """The two parts of a graph whose steps are all safe, or None if they would gain nothing."""
    model, varying = graph.model, set[int]()
    fixed, steps = list[Step](), list[Step]()
    for step in graph.steps:
        is_random = isinstance(step.operation, keras.Layer) and table.owners(step.operation)
        if is_random or any(id(t) in varying for t in step.inputs):
            varying.update(map(id, step.outputs))
            steps.append(step)
        else:
            fixed.append(step)
    read = [t for step in steps for t in step.inputs] + model.outputs
    border = list({id(t): t for t in read if id(t) not in varying}.values())
    plan = _absorbing(steps, model.outputs, in_trunk=False)
    if not fixed and len(plan) == len(steps):
        return None
    enter = entrance(model)
    trunk = partial(replay, _absorbing(fixed, border, in_trunk=True), model.inputs, border)
    rest = partial(replay, plan, border, model.output)
    return Split(lambda x, **flags: trunk(enter(x), **flags), rest, len(steps) == 1)
