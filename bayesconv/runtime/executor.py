"""Prediction in chunks of draws × examples, through graphs that are traced once per network."""

import math
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from tqdm import tqdm

from bayesconv.ops import support
from bayesconv.ops.axes import shape_of
from bayesconv.ops.native import map_serially
from bayesconv.runtime import graph, passes, structure
from bayesconv.runtime import tracing as inspection
from bayesconv.runtime.structure import Layer
from bayesconv.runtime.weight_source import WeightSource
from bayesconv.utils import checks, data
from bayesconv.weights.current_pass import Pass
from bayesconv.weights.spec import Params

# The largest activation of a batch: enough to spread the cost of reading each draw's weights.
_ACTIVATION_BYTES = {"CPU": 2**25, "GPU": 2**27}
# A CPU gains from a fold only where a loop's overhead would outweigh its work: for a lone example
# whose folded activations stay in the cache, or where one example's are tiny.
_CACHE_BYTES = 2**22
_TINY_BYTES = 2**10
_MAX_BATCH = 4096
# Draws in flight, each in ops of its own: one computes while the other's threads start and stop.
_LANES = 2
# Summarising takes float64 copies of a chunk's outputs, so chunks stay well under budget.
_OUTPUT_SHARE = 128


def progress(total: int | None, description: str, verbose: bool = True) -> Any:
    """A progress bar that appears only once a run has taken two seconds."""
    return tqdm(total=total, desc=description, delay=2, leave=False, disable=not verbose)


class Engine:
    """Runs one network under any weights, and under any values of its stock variables.

    On a CPU each draw goes through the whole network on its own, in a loop inside one graph. On
    other devices, and for very small work, a chunk's draws are folded into the batch axis.
    """

    def __init__(self, net: Layer) -> None:
        self.net = net
        self.layers = structure.random_layers(net)
        self.weights = structure.random_weights(self.layers)
        ours = {id(variable) for layer in self.layers.values() for variable in layer.variables}
        self.stock = [variable for variable in net.weights if id(variable) not in ours]
        known = ours | set(map(id, self.stock))
        self._generators = [v for v in net.variables if id(v) not in known and v.shape == (2,)]
        self.fold_limit = _TINY_BYTES if support.default_device() == "CPU" else math.inf
        self._functions: dict[Any, Any] = {}

    @classmethod
    def of(cls, net: Layer) -> "Engine":
        return structure.cached(net, "engine", lambda: cls(net))

    def stock_values(self) -> list[tf.Tensor]:
        """The current values of the variables that are not drawn. They do not change later."""
        return [tf.convert_to_tensor(variable) for variable in self.stock]

    def parts(self) -> tuple[Any, Any]:
        return structure.cached(self.net, "parts", lambda: graph.split(self.net))

    def _head_bytes(self, facts: inspection.Facts) -> int:
        """One example's largest activation in the part that runs for every draw."""
        return facts.activation_bytes if self.parts()[1] is self.net else facts.varying_bytes

    def scope(self, stock: list[tf.Tensor]) -> Any:
        """Inside it, the stock variables have these values."""
        # Seed generators cannot advance in the scope, so dropout that stays on gets new seeds.
        seeds = [(v, tf.random.uniform([2], 0, 2**30, tf.int32)) for v in self._generators]
        return keras.StatelessScope([*zip(self.stock, stock, strict=True), *seeds])

    def one_draw(self, net: Any, x: Any, weights: Params, centre: Params | None) -> Any:
        """`net(x)` under weights that have no batch shape, linearised if there is a `centre`."""

        def function(weights: Params) -> Any:
            return passes.run(net, x, Pass(structure.by_layer(self.layers, weights), None))

        return function(weights) if centre is None else passes.linearized(function, centre, weights)

    def forward(
        self,
        x: Any,
        weights: Params,
        stock: list[tf.Tensor],
        centre: Params | None,
        per_draw: bool = False,
        lanes: int | None = 1,
    ) -> Any:
        """`[draws, n, ...]`. With `per_draw`, `x` is `[draws, n, ...]` too.

        Each step of a loop takes `lanes` draws, which must divide their number. None folds them.
        """
        draws = shape_of(next(iter(weights.values())))[0]
        facts = inspection.inspect(self.net, data.take(x, 0) if per_draw else x)
        with self.scope(stock):
            head = self.net
            if not per_draw:
                trunk, head = self.parts()
                x = trunk(x, training=False)
            if lanes is None:
                return passes.run_folded(head, self.layers, x, weights, draws, per_draw=per_draw)

            def lane(i: tf.Tensor) -> list[tf.Tensor]:
                inputs = data.take(x, i) if per_draw else x
                with self.scope(stock):
                    y = self.one_draw(head, inputs, data.take(weights, i), centre)
                return keras.tree.flatten(y)

            def step(first: tf.Tensor) -> list[tf.Tensor]:
                outputs = [lane(first + offset) for offset in range(lanes)]
                return [tf.stack(each) for each in zip(*outputs, strict=True)]

            dtypes = [spec.dtype for spec in keras.tree.flatten(facts.outputs)]
            y = map_serially(step, tf.range(0, draws, lanes), dtypes)
            y = [tf.reshape(output, [draws, *shape_of(output)[2:]]) for output in y]
            return keras.tree.pack_sequence_as(facts.outputs, y)

    def __call__(
        self,
        x: Any,
        weights: Params,
        stock: list[tf.Tensor],
        centre: Params | None = None,
        per_draw: bool = False,
    ) -> Any:
        """`forward` as a graph, which is traced once for each kind of input."""
        example = data.take(x, 0) if per_draw else x
        draws = next(iter(weights.values())).shape[0]
        size = self._head_bytes(inspection.inspect(self.net, example))
        lone = data.count(example) == 1 and draws * size <= _CACHE_BYTES
        folds = centre is None and (lone or size <= self.fold_limit)
        lanes = None if folds else math.gcd(draws, _LANES)
        # Static sizes let a lone example's fold be one grouped convolution per layer.
        sizes = (draws, 1) if lone else (None, None)
        key = (inspection.signature(example), centre is None, per_draw, lanes, sizes)
        if key not in self._functions:
            leading = sizes if per_draw else sizes[1:]
            inputs = keras.tree.map_structure(
                lambda a: tf.TensorSpec([*leading, *a.shape[1:]], a.dtype), example
            )
            specs = {
                k: tf.TensorSpec([sizes[0], *w.shape[1:]], w.dtype) for k, w in weights.items()
            }
            function = tf.function(self.forward, autograph=False)
            self._functions[key] = function.get_concrete_function(
                inputs, specs, stock, centre, per_draw, lanes
            )
        x = keras.tree.map_structure(tf.convert_to_tensor, x)
        return self._functions[key](x, weights, stock, centre, per_draw, lanes)

    def plan(
        self, x: Any, source: WeightSource, batch_size: int | None, budget: int
    ) -> tuple[int, int]:
        """How many draws and how many examples go into one call."""
        facts = inspection.inspect(self.net, x)
        room = min(_ACTIVATION_BYTES[support.default_device()], budget // 16)
        fitting = max(1, room // facts.activation_bytes)
        examples = checks.optional_integer(batch_size, "batch_size") or min(fitting, _MAX_BATCH)
        examples = min(examples, data.count(x))
        draws = budget // (_OUTPUT_SHARE * examples * output_bytes(facts))
        if (size := self._head_bytes(facts)) <= self.fold_limit:
            draws = min(draws, room // (size * examples))
        draws = min(draws, source.chunk_size(budget))
        whole_steps = draws if draws >= source.size else draws - draws % _LANES
        return max(1, whole_steps), examples

    def chunks(
        self,
        x: Any,
        source: WeightSource,
        stock: list[tf.Tensor],
        centre: Params | None,
        batch_size: int | None,
        budget: int,
    ) -> Iterator[tuple[slice, slice, Any]]:
        """Yields which draws, which examples, and their outputs. Each draw is made once."""
        draws, examples = self.plan(x, source, batch_size, budget)
        for start, count in data.spans(source.size, draws):
            weights = source.take(start, count)
            for first, size in data.spans(data.count(x), examples):
                rows = slice(first, first + size)
                outputs = self(data.take(x, rows), weights, stock, centre)
                yield slice(start, start + count), rows, outputs


def output_bytes(facts: inspection.Facts) -> int:
    """The size of one example's outputs."""
    return sum(map(inspection.example_bytes, keras.tree.flatten(facts.outputs)))
