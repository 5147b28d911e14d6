"""An alarm for inputs unlike those that a network was trained on."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from bayesconv.engine import fusion
from bayesconv.engine.program import Program
from bayesconv.engine.recorder import Recorder
from bayesconv.interop.copying import Copier
from bayesconv.network import stateful, structure
from bayesconv.novelty import taps
from bayesconv.novelty.feature_distance import Cloud, CloudFit, log_distance
from bayesconv.ops import execution
from bayesconv.prediction.prediction import Prediction
from bayesconv.storage import container
from bayesconv.utils import checks, data
from bayesconv.utils.schema import Schema
from bayesconv.utils.types import Array, Arrays, Data, FilePath, Tensors

_KIND = "Novelty"
# Bounds a batch of small examples, whose features are copied in float64.
_MAX_BATCH = 1024
# Bounds the time to fit the maps: how many positions of a batch, chosen at random, enter it.
_POSITIONS = 4096
# Features with fewer channels than this have no direction to speak of. Saved files depend on it.
_DIRECTION_CHANNELS = 8


class Novelty:
    """Scores how unlike its training data a network finds an input, in about one plain pass.

    At several depths it fits Gaussians to the training features, and measures the Mahalanobis
    distance from the nearest. It keeps a copy of the network, which no later change reaches.

    Args:
        model: A trained model, ordinary or Bayesian. Random weights are taken at their means, and
            an ensemble by its first member. Or the result of `bayesconv.fit`, for its `network`.
        x: The training inputs: arrays, a list of examples, or
            a batched dataset, which may yield labels too.
        y: The labels of arrays. With one class per example, each class gets a mean of its own.
            Other targets, such as masks or real numbers, play no part.
        layers: The names of the layers whose outputs to read. By default it reads what up to four
            evenly spaced layers with kernels take in, the last among them.

    Raises:
        ValueError: If the model is not built, or `layers` names none of its layers.

    References:
        Lee et al. (2018). A simple unified framework for detecting out-of-distribution samples and
        adversarial attacks.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> x = np.random.default_rng(0).normal(size=(100, 3))
        >>> novelty = bc.Novelty(bc.models.mlp(3, 2), x[:60]).calibrate(x[60:])
        >>> (novelty.p_value(x[:2] + 10) <= 0.05).tolist()
        [True, True]
    """

    def __init__(
        self,
        model: Any,
        x: Data,
        y: Arrays | None = None,
        *,
        layers: Sequence[str] | None = None,
    ) -> None:
        schema = getattr(model, "schema", None)
        schema = schema if isinstance(schema, Schema) else Schema()
        net = structure.unwrap(model if isinstance(model, keras.Layer) else model.network)
        is_list = schema.as_stream(inputs := structure.input_count(net), x)
        self._schema = schema if is_list else schema.or_of(x)
        first = next(batches := self._schema.framed(inputs, x, y))
        if not net.built:
            raise checks.refuse("model", "be built, and trained", net.name)
        stateful.refuse(net, "`Novelty`")
        self._network = Copier()(net)
        program = Program(structure.built_for(self._network, first.x))
        self._start(program, taps.choose(program, first.x, layers))
        self._fit(itertools.chain([first], batches), _classes(first.y) is not None)

    def _start(self, program: Program, chosen: list[taps.Tap]) -> None:
        self._program, self._taps = program, chosen
        self._recorder = Recorder(program.net, program.own, taps.reading(program.net, chosen))
        self._recorder.freeze(program.like)
        self._features = self._recorder.at_means()
        # The sorted distances of held-out examples; after a prediction, its `epistemic` and both.
        self._held_out: list[np.ndarray] = []

    @execution.full_precision
    def _fit(self, blocks: Iterator[data.Batch], has_classes: bool) -> None:
        wholes: dict[int, CloudFit] = collections.defaultdict(CloudFit)
        places: dict[int, CloudFit] = collections.defaultdict(CloudFit)
        random = np.random.default_rng(0)
        for block in blocks:
            labels = _classes(block.y) if has_classes else None
            if has_classes and labels is None:
                raise checks.refuse("y", "hold classes in every batch or in none", block.y)
            for batch in self._split(data.Batch(block.x, labels)):
                tapped = self._split_off_masks(self._run(self._features, batch.x))
                for index, summary in enumerate(_summaries(tapped)):
                    wholes[index].add(np.asarray(summary), batch.y)
                for index, (features, mask) in enumerate(tapped):
                    if features.ndim > 2 and (mask is None or mask.any()):
                        rows = features.reshape(-1, features.shape[-1])
                        rows = rows if mask is None else rows[mask.ravel() > 0]
                        chosen = random.permutation(len(rows))[:_POSITIONS]
                        places[index].add(rows[chosen])
        self._clouds = [fit.finish() for fit in wholes.values()]
        self._map_clouds = {index: fit.finish() for index, fit in places.items()}

    def _split_off_masks(self, values: list[Any]) -> list[tuple[Any, Any]]:
        return [tap.split(each) for tap, each in zip(self._taps, values, strict=True)]

    def _distances(self, x: Tensors) -> list[tf.Tensor]:
        """Each example's distance; and then the deepest mask of padding, if there is one."""
        tapped = self._split_off_masks(self._features(x))
        logs = [log_distance(*pair) for pair in zip(self._clouds, _summaries(tapped), strict=True)]
        masks = [mask[..., 0] for _, mask in tapped if mask is not None]
        return [tf.exp(tf.add_n(logs) / len(logs)), *masks[-1:]]

    def _log_maps(self, x: Tensors) -> list[tf.Tensor]:
        tapped, logs = self._split_off_masks(self._features(x)), []
        for index, cloud in self._map_clouds.items():
            features, mask = tapped[index]
            logs.append(log_distance(cloud, features) * (1 if mask is None else mask[..., 0]))
        return logs

    @execution.full_precision
    def _run(self, method: Callable[..., Tensors], x: Arrays) -> list[np.ndarray]:
        """`method` on one batch, through a graph that is traced once."""
        leading = [self._recorder.trace(x).batch_size]
        outputs = list(map(np.asarray, self._program.compiled(method, method, x, leading)(x)))
        if any(np.isnan(values).any() for values in outputs):
            raise FloatingPointError(
                "The network's features are not numbers: its weights have diverged, or the inputs "
                "are far larger than those it was trained on."
            )
        return outputs

    def _inputs(self, x: Data) -> Iterator[Arrays]:
        blocks = self._schema.framed(structure.input_count(self._network), x)
        return (batch.x for block in blocks for batch in self._split(data.Batch(block.x)))

    def _split(self, block: data.Batch) -> Iterator[data.Batch]:
        trace = self._recorder.trace(block.x)
        return block.split(
            self._program.batch_size(trace, execution.current().batch_bytes, _MAX_BATCH)
        )

    def _signals(self, x: Data, prediction: Prediction | None) -> list[np.ndarray]:
        """Each example's distance, and then any prediction's epistemic uncertainty."""
        if prediction is not None and not isinstance(prediction, Prediction):
            raise checks.refuse("prediction", "be None or one `Prediction`", type(prediction))
        if prediction is not None and data.is_stream(x):
            rule = "be arrays beside a `prediction`, since a dataset may change its order"
            raise checks.refuse("x", rule, type(x))
        parts = [self._run(self._distances, batch) for batch in self._inputs(x)]
        distances = np.concatenate([part[0] for part in parts])
        if prediction is None:
            return [distances]
        if len(prediction.mean) != len(distances):
            rule = f"be that for the {len(distances)} examples of `x`"
            raise checks.refuse("prediction", rule, prediction)
        masks = data.concatenate(parts)[1:]
        return [distances, np.asarray(_per_example(prediction.epistemic, *masks))]

    def calibrate(self, x: Data, prediction: Prediction | None = None) -> Self:
        """Notes the scores of familiar inputs that training never saw, which `p_value` needs.

        Args:
            x: Those inputs. The least p-value is one over their number plus one.
            prediction: That for `x`. Later scores can then be joined with their own prediction's
                `epistemic`, which has to come from the same draws.

        Returns:
            This object.
        """
        signals = self._signals(x, prediction)
        held_out = [np.sort(signal) for signal in signals]
        if prediction is not None:
            held_out.append(np.sort(_joined(held_out, signals, is_new=False)))
        self._held_out = held_out
        return self

    def score(self, x: Data, prediction: Prediction | None = None) -> np.ndarray:
        """Scores each input: the higher, the less familiar.

        Alone, it is the squared distance per channel, as a geometric mean over the depths: about 1
        in training. With the `prediction` for `x`, it joins the p-values of that distance and of
        `epistemic` by Fisher's method, since each sees faults that the other misses.

        Args:
            x: The inputs to judge: arrays `[n, ...]`, or a batched dataset.
            prediction: That for `x`, to join the distance with its `epistemic`. `calibrate` must
                have been given one too.

        Returns:
            `[n]`.
        """
        if prediction is not None and len(self._held_out) < 3:
            raise ValueError(
                "Scores can be joined only after `calibrate(x_held, prediction=...)`. Received: a "
                "`prediction`, with none among the held-out data"
            )
        signals = self._signals(x, prediction)
        return signals[0] if prediction is None else np.asarray(_joined(self._held_out, signals))

    def p_value(self, x: Data, prediction: Prediction | None = None) -> np.ndarray:
        """Gives the chance that a familiar input has at least this `score`.

        So an alarm at `p <= 0.05` is false for at most 5% of familiar inputs, on average over the
        held-out data that `calibrate` might have had.

        Args:
            x: The inputs to judge: arrays `[n, ...]`, or a batched dataset.
            prediction: That for `x`, to join the distance with its `epistemic`. `calibrate` must
                have been given one too.

        Returns:
            `[n]`, from 0 to 1.

        Raises:
            ValueError: Before `calibrate`.
        """
        if not self._held_out:
            raise ValueError("`p_value` needs held-out data: call `calibrate(x_held)` first.")
        scores = self.score(x, prediction)
        return np.asarray(_tail(self._held_out[0 if prediction is None else 2], scores))

    def map(self, x: Data) -> np.ndarray:
        """Shows where each input is unfamiliar.

        Each depth's map is stretched over the input, so a fault is placed only as well as the
        network's stride and padding allow. A masked position gets 1, as a familiar one does.

        Args:
            x: The inputs to judge: arrays `[n, ...]`, or a batched dataset.

        Returns:
            The distance at each position: `[n] + spatial shape` of the first input.

        Raises:
            ValueError: If the layers that it reads have no positions.
        """
        if not self._map_clouds:
            raise ValueError("`map` needs features with positions, and the layers read have none.")
        maps = []
        for batch in self._inputs(x):
            logs, shape = self._run(self._log_maps, batch), keras.tree.flatten(batch)[0].shape
            rank = min(logs[0].ndim, len(shape)) - 1
            sizes = shape[-rank:] if taps.is_channels_first(self._network) else shape[1 : rank + 1]
            stretched = [_stretched(each, sizes) for each in logs if each.ndim == rank + 1]
            maps.append(np.exp(np.mean(stretched, 0)))
        return np.concatenate(maps)

    def save(self, path: FilePath) -> None:
        """Writes one HDF5 file. An existing file is replaced only once the new one is whole.

        Args:
            path: Where to write, such as `"novelty.h5"`.
        """
        with container.writing(path, _KIND, self._network) as file:
            file.json("taps", self._taps)
            file.schema(self._schema)
            groups = {"examples": dict(enumerate(self._clouds)), "positions": self._map_clouds}
            for group, clouds in groups.items():
                for index, cloud in clouds.items():
                    for name, values in cloud._asdict().items():
                        file.array(f"{group}/{index}/{name}", values)
            file.array("held_out", np.array(self._held_out, "float32"))

    @classmethod
    def load(
        cls, path: FilePath, *, custom_objects: dict[str, Any] | None = None, safe_mode: bool = True
    ) -> Self:
        """Reads a file that `save` wrote.

        Args:
            path: The file.
            custom_objects: Your own classes and functions, by name, as for Keras's `load_model`.
            safe_mode: As for `Draws.load`.

        Returns:
            The alarm, with its calibration.
        """
        new, file = object.__new__(cls), container.Reader(path, _KIND)
        new._network, new._schema = file.network(custom_objects, safe_mode), file.schema()
        new._start(Program(new._network), [taps.Tap(*tap) for tap in file.json("taps")])
        new._clouds = list(_clouds_in(file, "examples").values())
        new._map_clouds = _clouds_in(file, "positions")
        new._held_out = list(file.array("held_out"))
        return new


def served(novelty: Novelty, x: Tensors, epistemic: tf.Tensor | None) -> dict[str, tf.Tensor]:
    """The outputs that `novelty` adds to an export."""
    (score, *mask), held_out = fusion.guarded(lambda: novelty._distances(x)), novelty._held_out
    if len(held_out) > 1:
        if epistemic is None:
            rule = "be calibrated without a prediction, for draws with several outputs"
            raise checks.refuse("novelty", rule, novelty)
        score = _joined(held_out, [score, _per_example(epistemic, *mask)])
    return {"novelty": score} | ({"p_value": _tail(held_out[-1], score)} if held_out else {})


def _clouds_in(file: container.Reader, group: str) -> dict[int, Cloud]:
    indices = sorted({int(name.partition("/")[0]) for name in file.names(group)})
    return {i: Cloud(*(file.array(f"{group}/{i}/{n}") for n in Cloud._fields)) for i in indices}


def _classes(y: Any) -> np.ndarray | None:
    """One class per example, if that is what the targets are: names, indices or one-hot rows."""
    if y is None or len(leaves := keras.tree.flatten(data.to_numpy(y))) > 1:
        return None
    (labels,) = leaves
    if labels.ndim == 2 and labels.shape[1] > 1:
        is_one_hot = np.isin(labels, [0, 1]).all() and (labels.sum(1) == 1).all()
        return labels.argmax(1) if is_one_hot else None
    is_real = labels.dtype.kind == "f" and (labels != np.round(labels)).any()
    return None if is_real or labels.size != len(labels) else labels.ravel()


def _summaries(tapped: list[tuple[Array, Array | None]]) -> list[tf.Tensor]:
    """Each depth's mean over positions, and then the directions of those means.

    Weak features, as from a blurred image, lie near the data and differ only in their direction.
    """
    means = [_mean(each, mask, range(1, len(each.shape) - 1)) for each, mask in tapped]
    wide = (mean for mean in means if mean.shape[-1] >= _DIRECTION_CHANNELS)
    return means + [tf.math.l2_normalize(mean, -1) for mean in wide]


def _mean(values: Array, mask: Array | None, axes: range) -> tf.Tensor:
    if mask is None:
        return tf.reduce_mean(values, axes)
    counted = mask * tf.ones_like(values)
    return tf.reduce_sum(values * counted, axes) / tf.maximum(tf.reduce_sum(counted, axes), 1)


def _per_example(epistemic: Array, mask: Array | None = None) -> tf.Tensor:
    """The mean over an example's elements; over the unmasked ones, if `mask` is of those."""
    rank = len(epistemic.shape)
    if mask is None or tuple(epistemic.shape[1 : len(mask.shape)]) != tuple(mask.shape[1:]):
        return _mean(tf.cast(epistemic, tf.float32), None, range(1, rank))
    mask = mask[(..., *[None] * (rank - len(mask.shape)))]
    return _mean(tf.cast(epistemic, tf.float32), mask, range(1, rank))


def _tail(held_out: np.ndarray, scores: Array, is_new: bool = True) -> Array:
    """The share of the sorted `held_out` that is at least each score, which counts too if new."""
    if tf.is_symbolic_tensor(scores):  # TFLite cannot search.
        above = tf.reduce_sum(tf.cast(scores[:, None] <= held_out, tf.float32), 1)
    else:
        above = len(held_out) - np.searchsorted(held_out, scores)
    return (above + int(is_new)) / (len(held_out) + is_new)


def _joined(held_out: list[np.ndarray], signals: list[Array], is_new: bool = True) -> tf.Tensor:
    """Fisher's statistic of the two signals' p-values, `-log(p1 p2)`."""
    first, second = (_tail(*pair, is_new) for pair in zip(held_out, signals, strict=False))
    return -tf.math.log(tf.cast(first * second, tf.float32))


def _stretched(maps: np.ndarray, sizes: tuple[int, ...]) -> list[np.ndarray]:
    from scipy.ndimage import zoom

    return [zoom(a, np.divide(sizes, a.shape), None, 1, "nearest", grid_mode=True) for a in maps]
