"""Where the input drives the answer, or its uncertainty (Simonyan et al. 2014)."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bayesconv.likelihoods import Likelihood
from bayesconv.ops import execution
from bayesconv.prediction.in_graph import summarized
from bayesconv.predictors.predictor import Predictor
from bayesconv.utils import arrays, checks, data
from bayesconv.utils.progress import progress
from bayesconv.utils.types import Arrays, Data

_KINDS = ("mean", "epistemic", "aleatoric", "total")


def _explained(values: tf.Tensor, likelihood: Likelihood, of: str, target: Any) -> tf.Tensor:
    """The entries of a summary whose sum is differentiated."""
    is_by_class = likelihood.has_classes and likelihood.joins_channels
    if target is None:
        return tf.reduce_max(values, likelihood.axis) if is_by_class and of == "mean" else values
    if is_by_class and of != "mean":
        raise checks.refuse("target", "be None for an uncertainty over all the classes", target)
    if isinstance(target, str) and getattr(likelihood, "classes", None) is not None:
        target = int(likelihood.numbered(np.array([target]))[0])
    values = values[:, None] if values.shape.rank == 1 else values
    if not checks.is_integer(target) or not 0 <= target < values.shape[likelihood.axis]:
        rule = f"be one of the {values.shape[likelihood.axis]} classes or channels"
        raise checks.refuse("target", rule, target)
    return tf.gather(values, target, axis=likelihood.axis)


def _watchable(a: np.ndarray) -> tf.Tensor:
    return tf.constant(a.astype(np.result_type(a, "float32")) if a.dtype.kind in "biuf" else a)


def saliency(
    predictor: Predictor,
    x: Data,
    of: str = "mean",
    *,
    target: int | str | None = None,
    output: int | str | None = None,
    verbose: bool = True,
) -> Arrays:
    """Computes the gradient of each example's prediction by its input, per unit of that input.

    A positive entry means that a larger value there would raise the quantity. Outputs with
    positions or channels are summed. For columns of unlike units, multiply by their deviations.

    Args:
        predictor: `Draws`, a student or a predictor by moments.
        x: Inputs, as for `predict_distribution`.
        of: `"mean"`, `"epistemic"`, `"aleatoric"` or `"total"`, as in a `Prediction`. For classes,
            the mean is the probability of the predicted class.
        target: Another class, or one channel of the outputs.
        output: Which output of several: its key or its index.
        verbose: Show a progress bar on long runs.

    Returns:
        An array shaped as `x`, or one for each input. An input that is looked up gets zeros.

    Raises:
        ValueError: If no input has a gradient, as where all are tokens.

    References:
        Simonyan et al. (2014). Deep inside convolutional networks.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> net = keras.Sequential([keras.Input((3,)), bc.layers.Dense(2)])
        >>> bc.saliency(bc.BayesianModel(net).draw(), np.ones((4, 3)), of="epistemic").shape
        (4, 3)
    """
    if not isinstance(predictor, Predictor):
        rule = "be a predictor, such as `Draws`; `model.draw()` gives one"
        raise checks.refuse("predictor", rule, predictor)
    of, outputs, runner = checks.one_of(of, "of", _KINDS), predictor._outputs, predictor._runner
    indices = outputs.pack(list(range(len(outputs.likelihoods))))
    indices = dict(enumerate(indices)) if isinstance(indices, list | tuple) else indices
    indices = indices if isinstance(indices, dict) else {None: 0}
    if output not in indices:
        raise checks.refuse("output", f"be one of {list(indices)}", output)
    likelihood = outputs.likelihoods[index := indices[output]]

    def gradient(piece: Arrays) -> Arrays:
        leaves = keras.tree.flatten(inputs := keras.tree.map_structure(_watchable, piece))
        watched = [a for a in leaves if a.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(watched)
            y = outputs.flat(predictor(inputs))[index]
            # In float32, a probability near 1 would have lost the digits that its gradient needs.
            y = tf.cast(y, tf.float64) if likelihood.has_closed_form else y
            values = summarized(predictor._sampling, likelihood, y)[of]
            total = tf.reduce_sum(_explained(values, likelihood, of, target))
        gradients = dict(zip(map(id, watched), tape.gradient(total, watched), strict=True))
        if all(each is None for each in gradients.values()):
            raise checks.refuse("x", "hold quantities that the outputs have a gradient by", "none")

        def as_array(a: tf.Tensor) -> np.ndarray:
            own = gradients.get(id(a))
            return np.zeros(a.shape, "f") if own is None else tf.convert_to_tensor(own).numpy()

        return keras.tree.map_structure(as_array, inputs)

    given, x, parts = x, predictor._arranged(x), []
    with progress(None if data.is_stream(x) else data.length(x), "Saliency", verbose) as bar:
        for block in data.blocks(x):
            used = runner.size * predictor._padded(runner).trace(block).activation_bytes
            for piece in data.Batch(block).split(max(execution.current().batch_bytes // used, 1)):
                parts.append(gradient(piece.x))
                bar.update(data.count(piece.x))
    maps = data.concatenate(parts)
    if data.is_stream(given) or x is given:
        return maps
    each = map(_like_table, *map(keras.tree.flatten, (maps, x, given)))
    return keras.tree.pack_sequence_as(maps, list(each))


def _like_table(slopes: np.ndarray, arranged: Any, given: Any) -> np.ndarray:
    """The slopes in the order of the given table's columns. One that was not fitted gets zeros."""
    read, wanted = arrays.column_names(arranged), arrays.column_names(given)
    if read is None or wanted is None or read == wanted:
        return slopes
    by_name = dict(zip(read, slopes.T, strict=True))
    return np.transpose([by_name.get(name, np.zeros_like(slopes[:, 0])) for name in wanted])
