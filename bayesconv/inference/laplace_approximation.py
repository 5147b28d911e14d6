"""The Laplace approximation (MacKay 1992)."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from bayesconv.conversion import selection
from bayesconv.inference import common, gauss_newton
from bayesconv.likelihoods import LikelihoodArgument
from bayesconv.prediction.draws import Draws
from bayesconv.runtime import table
from bayesconv.runtime.program import Program
from bayesconv.runtime.weight_source import DEFAULT_BUDGET
from bayesconv.utils import checks, data
from bayesconv.utils.progress import progress
from bayesconv.utils.types import Arrays, Data, Network
from bayesconv.weights.noise import Noise, as_seed
from bayesconv.weights.spec import Params


def laplace(
    model: Network,
    x: Data,
    *,
    likelihood: LikelihoodArgument | None = None,
    curvature: str = "kronecker",
    prior_precision: float | None = None,
    draws: int = 32,
    seed: int | None = None,
    dataset_size: int | None = None,
    batch_size: int = 128,
    verbose: bool = True,
) -> Draws:
    """Draws from a Gaussian around the trained weights, which are taken as the posterior's mode.

    The outputs are linear in the last layer, so its draws run through the network as they are.
    Draws over all layers run through the network linearised about the mode: that is the model
    whose posterior this is, and the real network would underfit (Immer et al. 2021).

    Args:
        model: A trained stock model, a Bayesian network, or a `BayesianModel`.
        x: The training inputs: arrays or a batched dataset. The curvature needs no labels.
        likelihood: Needed unless `model` is a `BayesianModel`. A noise scale is used as it is.
        curvature: `"kronecker"` or `"full"` over the last layer, or `"diagonal"` over all the
            trainable variables.
        prior_precision: Of a zero-mean Gaussian prior, which replaces the layers' own. By default
            the one of highest marginal likelihood; it is in the result's `diagnostics`.
        draws: How many draws.
        seed: Fixes them, and the random probes of the diagonal.
        dataset_size: Where `x` is a sample of the training data, the size of the whole.
        batch_size: Examples per step.
        verbose: Show a progress bar on long runs.
    """
    from scipy.optimize import brentq

    checks.one_of(curvature, "curvature", ["kronecker", "full", "diagonal"])
    diagonal = curvature == "diagonal"
    size, sizes = checks.integer(batch_size, "batch_size"), []
    first, x = data.peek(x)
    replaced = common.with_normalizations if diagonal else lambda m: selection.linear_layers(m)[-1:]
    subject = common.prepare(model, likelihood, replaced, first)
    program, outputs = Program.of(subject.network), subject.outputs
    if diagonal:
        free = common.trained(program)
        per_example = table.bytes_per_draw(program.table_for(free).values())
        size = max(1, min(size, DEFAULT_BUDGET // (32 * per_example)))

    def batches() -> Iterator[Arrays]:
        with progress(None, "Laplace", verbose) as bar:
            for block in data.blocks(x):
                outputs.check(program.trace(block))
                for start, count in data.spans(data.count(block), size):
                    yield data.take(block, slice(start, start + count))
                    sizes.append(count)
                    bar.update(count)

    if diagonal:
        found = gauss_newton.diagonal(program, outputs, free, batches(), as_seed(seed))
    else:
        found = gauss_newton.last_layer(program, outputs, batches(), curvature == "full")
    entries = program.table_for(found.keys)
    means = table.means(entries)
    factor = (checks.optional_integer(dataset_size, "dataset_size") or sum(sizes)) / sum(sizes)
    values = {name: np.maximum(v, 0) * factor for name, v in found.eigenvalues.items()}
    if prior_precision is None:
        norm = sum(np.square(np.float64(means[key])).sum() for key in found.keys)

        def slope(log_precision: float) -> float:
            """That of the log marginal likelihood, which is concave in `log_precision`."""
            precision = math.exp(log_precision)
            return sum((v / (v + precision)).sum() for v in values.values()) - precision * norm

        bounded = slope(-20) > 0 > slope(20)
        prior_precision = math.exp(
            brentq(slope, -20, 20) if bounded else math.copysign(20, slope(0))
        )
    precision = checks.positive(prior_precision, "prior_precision")
    scales = {name: tf.cast((v + precision) ** -0.5, "float32") for name, v in values.items()}

    def deviations(noise_of: Callable[[str], Noise]) -> Params:
        return found.rotate({k: s * noise_of(k).normal(list(s.shape)) for k, s in scales.items()})

    source = common.gaussian_draws(entries, means, deviations, draws, seed)
    result = subject.draws(program, source, means if diagonal else None)
    result.diagnostics["prior_precision"] = precision
    return result
