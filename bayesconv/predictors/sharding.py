"""Shares a prediction's examples among the replicas of a `tf.distribute` strategy."""

import contextlib
import functools
import hashlib
import itertools
import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.likelihoods.outputs import Outputs
from bayesconv.ops import execution
from bayesconv.prediction import unequal
from bayesconv.prediction.prediction import Prediction, Predictions, contents
from bayesconv.utils import checks, data
from bayesconv.utils.progress import progress
from bayesconv.utils.types import Arrays, Data, Strategy
from bayesconv.weights.noise import as_seed

# Bounds the message by which workers see that they hold one model: so many numbers of each tensor.
_COMPARED = 16


def is_needed(strategy: Strategy | None) -> bool:
    """Whether `strategy` has several replicas."""
    if strategy is not None and not hasattr(strategy, "num_replicas_in_sync"):
        raise checks.refuse("strategy", "be None or a `tf.distribute.Strategy`", strategy)
    return strategy is not None and strategy.num_replicas_in_sync > 1


def common_seed(strategy: Strategy | None, seed: int | None) -> int | None:
    """`seed`; or in place of None, a fresh one that is the same on every worker."""
    if seed is not None or not is_needed(strategy):
        return seed
    return from_each_worker(strategy, int(as_seed(None)))[0]


def own_replicas(strategy: Strategy) -> list[int]:
    """The numbers of this worker's replicas."""
    ids = strategy.experimental_distribute_values_from_function(
        lambda context: context.replica_id_in_sync_group
    )
    return [int(each) for each in strategy.experimental_local_results(ids)]


def predict(
    strategy: Strategy,
    predict_here: Callable[[Arrays], Predictions],
    outputs: Outputs,
    numbers: Any,
    x: Data,
    verbose: bool,
) -> Predictions:
    """The whole prediction, on every worker. Each must call this, with the same `x`.

    `predict_here` predicts some examples on the current device. `numbers` is a structure of what
    the predictions depend on, for the workers to compare.
    """
    _require_one_model(strategy, [numbers, [each.weights for each in outputs.likelihoods]])
    own, devices = own_replicas(strategy), strategy.extended.worker_devices

    def share(block: Arrays, replica: int, device: str) -> tuple[int, Any]:
        ends = np.linspace(0, data.count(block), strategy.num_replicas_in_sync + 1).astype(int)
        if (rows := slice(ends[replica], ends[replica + 1])).start == rows.stop:
            return replica, None
        with tf.device(device):
            predictions = outputs.unpack(predict_here(data.take(block, rows)))
        # Every worker has the likelihoods already.
        return replica, list(map(contents, predictions))

    done = []
    with progress(None, "Predicting", verbose) as bar, ThreadPoolExecutor(len(own)) as pool:
        for block in _common_blocks(strategy, x):
            with failing_together(strategy):
                shares = list(pool.map(partial(share, block), own, devices))
            everyone = sorted(itertools.chain(*from_each_worker(strategy, shares)))
            done += [part for _, part in everyone if part]
            bar.update(data.count(block))
    each = zip(outputs.likelihoods, zip(*done, strict=True), strict=True)
    whole = ([Prediction(one, *part) for part in parts] for one, parts in each)
    return outputs.pack(list(map(unequal.joined, whole)))


@functools.cache
def _gatherer(strategy: Strategy) -> Callable[[np.ndarray], tf.Tensor]:
    """Joins all the workers' vectors. Outside a graph, `gather` would trace one at each call."""
    devices = len(strategy.extended.worker_devices)

    def gathered(words: tf.Tensor) -> tf.Tensor:
        # A worker speaks through its first replica.
        each = strategy.experimental_distribute_values_from_function(
            lambda at: words[: 0 if at.replica_id_in_sync_group % devices else None]
        )
        return strategy.gather(each, axis=0)

    return execution.current().traced(gathered, input_signature=[tf.TensorSpec([None], tf.int32)])


def from_each_worker(strategy: Strategy, message: Any) -> list[Any]:
    """Every worker's `message`, in one order on all of them."""
    if len(strategy.extended.worker_devices) == strategy.num_replicas_in_sync:
        return [message]
    # Collective ops carry no bytes. Unpickling ignores the padding to whole words.
    packed = pickle.dumps(message)
    words = np.frombuffer(packed + bytes(-len(packed) % 4), "int32")
    gathered = _gatherer(strategy)
    ends = np.cumsum(gathered(np.array([len(words)], "int32")))
    return [pickle.loads(part.tobytes()) for part in np.split(gathered(words).numpy(), ends[:-1])]


@contextlib.contextmanager
def failing_together(strategy: Strategy) -> Iterator[None]:
    """Raises one worker's error on all, which would otherwise wait for it."""
    try:
        yield
    except Exception as error:
        from_each_worker(strategy, f"{type(error).__name__}: {error}")
        raise
    for failure in filter(None, from_each_worker(strategy, None)):
        raise RuntimeError(f"The call failed on another worker, with {failure}")


def _require_one_model(strategy: Strategy, numbers: Any) -> None:
    flat = (np.ravel(np.asarray(each))[:_COMPARED] for each in keras.tree.flatten(numbers))
    heads = np.concatenate([each.astype("float64") for each in flat if not each.dtype.hasobject])
    first, *others = from_each_worker(strategy, heads)
    # Unlike processors may round one draw differently.
    if not all(first.shape == o.shape and np.allclose(first, o, 1e-4, 1e-6, True) for o in others):
        raise ValueError(
            "With `strategy`, all workers must hold the same draws and calibration. Give them one "
            "`seed` when they draw, or load one file. Received: workers whose numbers differ"
        )


def _common_blocks(strategy: Strategy, x: Data) -> Iterator[Arrays]:
    """`data.blocks`, each checked to be the same on all the workers."""
    blocks = data.blocks(x)
    while True:
        with failing_together(strategy):
            block = next(blocks, None)
        require_same(strategy, block)
        if block is None:
            return
        yield block


def require_same(strategy: Strategy, x: Arrays | None) -> None:
    if len(set(from_each_worker(strategy, _digest(x)))) > 1:
        raise ValueError(
            "With `strategy`, `x` must hold the same examples in the same order on all "
            "workers: do not shard or shuffle it. Received: workers whose batches differ"
        )


def _digest(block: Arrays | None) -> bytes:
    digest = hashlib.blake2b()
    for array in keras.tree.flatten(block):
        if array is not None:
            digest.update(
                str(array.tolist()).encode() if array.dtype.hasobject else array.ravel().data
            )
    return digest.digest()
