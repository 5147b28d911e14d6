"""Figures of predictions and posteriors. Each draws on `ax`, or on new axes, and returns them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from bayesconv import metrics
from bayesconv.conversion import pruning
from bayesconv.metrics import by_class
from bayesconv.metrics.scores import BINS, KINDS, uncertainty
from bayesconv.network import table
from bayesconv.prediction.prediction import Prediction, present
from bayesconv.utils import checks
from bayesconv.utils.types import Network

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.colors import Colormap

__all__ = [
    "regression_band",
    "reliability_diagram",
    "risk_coverage",
    "saliency_map",
    "signal_to_noise",
    "uncertainty_histogram",
    "uncertainty_map",
]

# So many tell a bin's rate to about a third.
_POSITIVES_IN_A_BIN = 10


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: install bayesconv's `plots` extra.") from error
    return pyplot.subplots(figsize=(5, 3.8), layout="constrained")[1]


def _legend(ax: Axes, *entries: Any, **options: Any) -> None:
    """Matplotlib would read a user's text between two dollar signs as a formula."""
    for text in ax.legend(*entries, **options).get_texts():
        text.set_parse_math(False)


def _label(p: Prediction, kind: str) -> str:
    return f"{kind.capitalize()} uncertainty ({'nats' if p.is_classification else 'variance'})"


def reliability_diagram(
    p: Prediction,
    y: ArrayLike,
    bins: int = BINS,
    *,
    mask: ArrayLike | None = None,
    label: str = "model",
    per_class: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Plots accuracy against confidence, with each bin's standard error.

    Args:
        p: A prediction of `n` examples.
        y: Their targets.
        bins: How many bins of equal width divide the probabilities.
        mask: A weight for each example or each element. Zero leaves a target out.
        label: The curve's name in the legend.
        per_class: Plot each class's or label's own rate against its probability. The axes are then
            logarithmic, and each bin holds about as many of its positives, so a rare one shows.
        ax: The Matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `p` is a regression's, or `y` does not fit it.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> logits = np.log([[[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]]])  # One draw, three examples.
        >>> p = bc.Prediction.from_outputs(logits, "categorical")
        >>> bc.plots.reliability_diagram(p, [0, 1, 1]).figure.savefig("reliability.png")
    """
    if per_class:
        return _reliability_by_class(
            list(by_class.labels(p, y, mask)), checks.integer(bins, "bins"), ax
        )
    confidence, accuracy, counts = metrics.reliability(p, y, bins, mask=mask)
    ax = _axes(ax)
    if not ax.lines:
        ax.plot([0, 1], [0, 1], ":", color="gray", label="calibrated")
    # One imagined hit and one miss keep a bin of few examples from looking certain.
    smoothed = (accuracy * counts + 1) / (counts + 2)
    error = np.sqrt(smoothed * (1 - smoothed) / counts)
    name = f"{label}, ECE {metrics.ece(p, y, bins, mask=mask):.3f}"
    ax.errorbar(confidence, accuracy, error, marker="o", markersize=4, capsize=2, label=name)
    ax.set(xlabel="Confidence", ylabel="Accuracy", xlim=(0, 1.02), ylim=(0, 1.02))
    _legend(ax, loc="upper left")
    return ax


def _reliability_by_class(labels: list[by_class.Label], most: int, ax: Axes | None) -> Axes:
    ax, curves, names, lowest = _axes(ax), [], [], 0.1
    for label in (each for each in labels if each.positives.any()):
        bins = np.clip(label.positives.sum() // _POSITIVES_IN_A_BIN, 1, most)
        own = label.logs[label.positives > 0]
        edges = np.quantile(own, np.arange(1, bins) / bins)
        weights, expected, found = label.binned(np.searchsorted(edges, label.logs))
        weights, expected, found = (a[found > 0] for a in (weights, expected, found))
        rates, probs, scores = found / weights, expected / weights, label.scores()
        error = np.sqrt(rates * np.maximum(1 - rates, 0) / weights)
        curves.append(ax.errorbar(probs, rates, error, marker="o", markersize=4, capsize=2))
        names.append(f"{label.name}: {scores['count']:.0f}, AUROC {scores['auroc']:.2f}")
        lowest = max(min(lowest, rates.min() / 2, probs.min() / 2), 1e-9)
    ax.plot([lowest, 1], [lowest, 1], ":", color="gray")
    ax.set(xscale="log", yscale="log", xlabel="Probability", ylabel="Rate")
    _legend(ax, curves, names, fontsize="small")
    return ax


def uncertainty_histogram(
    familiar: Prediction, unfamiliar: Prediction, kind: str = "epistemic", *, ax: Axes | None = None
) -> Axes:
    """Plots how far an uncertainty sets unfamiliar inputs apart from familiar ones.

    Args:
        familiar: The prediction of inputs like the training data.
        unfamiliar: That of other inputs.
        kind: Which uncertainty: `"epistemic"`, `"total"` or `"aleatoric"`.
        ax: The Matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: For another `kind`.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> logits = np.log([[[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]]])  # One draw, three examples.
        >>> p = bc.Prediction.from_outputs(logits, "categorical")
        >>> bc.plots.uncertainty_histogram(p[:2], p[2:], "total").figure.savefig("histogram.png")
    """
    scores = {"familiar": familiar, "unfamiliar": unfamiliar}
    values = {name: uncertainty(p, kind) for name, p in scores.items()}
    edges = np.histogram_bin_edges(np.concatenate(list(values.values())), 40)
    ax = _axes(ax)
    for name, each in values.items():
        ax.hist(each, list(edges), weights=np.full(len(each), 1 / len(each)), alpha=0.6, label=name)
    ax.set(xlabel=_label(familiar, kind), ylabel="Share of inputs")
    ax.legend(title=f"AUROC {metrics.auroc(familiar, unfamiliar, kind):.3f}")
    return ax


def risk_coverage(
    p: Prediction,
    y: ArrayLike,
    kind: str = "total",
    *,
    mask: ArrayLike | None = None,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plots the error that is left as the least certain elements are set aside.

    Args:
        p: A prediction of `n` examples.
        y: Their targets.
        kind: Which uncertainty: `"epistemic"`, `"total"` or `"aleatoric"`.
        mask: A weight for each example or each element. Zero leaves a target out.
        label: The curve's name in the legend.
        ax: The Matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `y` does not fit `p`, or for another `kind`.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> logits = np.log([[[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]]])  # One draw, three examples.
        >>> p = bc.Prediction.from_outputs(logits, "categorical")
        >>> bc.plots.risk_coverage(p, [0, 1, 1]).figure.savefig("risk.png")
    """
    kept, risk = metrics.risk_coverage(p, y, kind, mask=mask)
    ax = _axes(ax)
    ax.plot(kept, risk, label=label)
    name = "Error rate" if p.is_classification else "Mean squared error"
    ax.set(xlabel="Share kept, surest first", ylabel=name, xlim=(0, 1))
    if label:
        _legend(ax)
    return ax


def uncertainty_map(
    p: Prediction,
    index: int = 0,
    kind: str = "epistemic",
    *,
    plane: int | None = None,
    image: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plots the uncertainty at each position of one signal, image or volume.

    Args:
        p: A prediction at each position. Its uncertainty is averaged over any channels.
        index: Which example to show.
        kind: Which uncertainty: `"epistemic"`, `"total"` or `"aleatoric"`.
        plane: For a volume, the slice along its first axis; by default the middle one.
        image: That example's input, or all the inputs, to show in grey beneath.
        ax: The Matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `p` has no positions, or `image` has others.

    Examples:
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> logits = np.random.default_rng(0).normal(size=(8, 1, 16, 16, 2))
        >>> p = bc.Prediction.from_outputs(logits, "categorical")
        >>> bc.plots.uncertainty_map(p).figure.savefig("map.png")
    """
    values = np.where(present(p), getattr(p, checks.one_of(kind, "kind", KINDS)), np.nan)
    if values.ndim == p.mean.ndim:
        values = values.mean(p.likelihood.axis)
    if values.ndim not in (2, 3, 4):
        raise checks.refuse("p", "be a prediction per time step, per pixel or per voxel", p)
    values = values[index]
    grey = None if image is None else _grey(image, index, values.shape, p.likelihood.axis)
    if values.ndim == 3:
        plane = len(values) // 2 if plane is None else plane
        values, grey = values[plane], None if grey is None else grey[plane]
    ax = _axes(ax)
    if values.ndim == 1:
        ax.plot(values)
        ax.set(xlabel="Time step", ylabel=_label(p, kind))
        if grey is not None:
            ax.twinx().plot(grey, color="gray", linewidth=0.7)
        return ax
    if grey is not None:
        ax.imshow(grey, cmap="gray")
    shown = ax.imshow(values, cmap="magma" if grey is None else _glow(), vmin=0)
    ax.figure.colorbar(shown, ax=ax, label=_label(p, kind))
    ax.set(xticks=[], yticks=[])
    return ax


def saliency_map(
    saliency: ArrayLike,
    x: ArrayLike,
    index: int = 0,
    *,
    plane: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plots the size of one example's saliency over its input; for a table, a bar per column.

    Args:
        saliency: The result of `bayesconv.saliency`.
        x: The inputs, of the same shape, with their channels last.
        index: Which example to show.
        plane: For a volume, the slice along its first axis; by default the most salient one.
        ax: The Matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If the two shapes differ.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> net = keras.Sequential([keras.Input((3,)), bc.layers.Dense(2)])
        >>> x = np.ones((1, 3))
        >>> values = bc.saliency(bc.BayesianModel(net).draw(), x)
        >>> bc.plots.saliency_map(values, x).figure.savefig("saliency.png")
    """
    values, inputs = np.asarray(saliency, float), np.asarray(x)
    if values.shape != inputs.shape or not 2 <= values.ndim <= 5:
        rule = f"be shaped as a batch of rows, signals, images or volumes `x`, {inputs.shape}"
        raise checks.refuse("saliency", rule, f"shape {values.shape}")
    ax = _axes(ax)
    if values.ndim == 2:
        ax.bar(range(values.shape[1]), values[index])
        ax.set(xlabel="Column", ylabel="Saliency")
        return ax
    sizes, grey = np.linalg.norm(values[index], axis=-1), inputs[index].mean(-1)
    if sizes.ndim == 3:
        plane = int(sizes.sum((1, 2)).argmax()) if plane is None else plane
        sizes, grey = sizes[plane], grey[plane]
    if sizes.ndim == 1:
        ax.plot(grey, color="gray", linewidth=0.7)
        shown: Any = ax.scatter(range(len(grey)), grey, 14, sizes, cmap=_glow(), vmin=0, zorder=2)
        ax.set(xlabel="Time step", ylabel="Input")
    else:
        ax.imshow(grey, cmap="gray")
        shown = ax.imshow(sizes, cmap=_glow(), vmin=0)
        ax.set(xticks=[], yticks=[])
    ax.figure.colorbar(shown, ax=ax, label="Size of the saliency")
    return ax


def _grey(image: ArrayLike, index: int, shape: tuple[int, ...], axis: int) -> np.ndarray:
    """One example's input, averaged over its channels."""
    pixels = np.asarray(image)
    pixels = (pixels[index] if pixels.ndim == len(shape) + 2 else pixels).astype(float)
    pixels = pixels.mean(0 if axis == 1 else -1) if pixels.ndim == len(shape) + 1 else pixels
    if pixels.shape != shape:
        raise ValueError(
            f"`image` must have the map's shape, {shape}, beside any channels. "
            f"Received: image.shape={np.shape(image)}"
        )
    return pixels


def _glow() -> Colormap:
    """A colour map from clear through red to yellow."""
    from matplotlib.colors import LinearSegmentedColormap

    return LinearSegmentedColormap.from_list("glow", [(1, 0, 0, 0), (1, 0, 0, 0.75), (1, 1, 0, 1)])


def regression_band(
    p: Prediction,
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
    level: float = 0.9,
    *,
    mask: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plots a regression's mean and its central interval. Masked elements are left out.

    Args:
        p: A prediction of `n` examples.
        x: The horizontal position of each element of `p`; by default its index.
        y: Observed targets, to show as points.
        level: The probability that the interval holds.
        mask: A weight for each example or each element. Zero leaves a target out.
        ax: The Matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If `p` is a classification's, or `x` has another size.

    Examples:
        >>> import bayesconv as bc
        >>> means = [[[1.0], [2.0]]]  # One draw, two examples, one output.
        >>> p = bc.Prediction.from_outputs(means, bc.likelihoods.Gaussian(0.5))
        >>> bc.plots.regression_band(p, y=[1.2, 1.9]).figure.savefig("band.png")
    """
    low, high = p.interval(level)
    x = np.arange(p.mean.size) if x is None else np.ravel(x)
    if x.size != p.mean.size:
        raise ValueError(f"`x` must have the {p.mean.size} values of `p`. Received: {x.size}")
    order, ax = np.argsort(x), _axes(ax)
    order = order[present(p).ravel()[order]]
    at, mean, *ends = (each.ravel()[order] for each in (x, p.mean, low, high))
    (line,) = ax.plot(at, mean, label="mean")
    ax.fill_between(at, *ends, color=line.get_color(), alpha=0.25, label=f"{level:.0%} interval")
    if y is not None:
        values, weights, _ = map(np.ravel, p.observe(np.reshape(y, p.mean.shape), mask))
        known = weights > 0
        ax.plot(x[known], values[known], ".", color="black", markersize=3, label="observed")
    ax.legend()
    return ax


def _keras_names(net: Network, keys: Iterable[str]) -> Iterator[str]:
    """The name of each kernel's layer, with the kernel's own if that is not just "kernel"."""
    owners = table.require_owners(net)
    layers, weights = dict(owners), table.entries(owners)
    for key in keys:
        if (weight := weights[key]).target is None:
            layer, name = layers[key.removesuffix(weight.spec.name)].name, weight.spec.name
        else:
            layer, _, name = weight.target.path.rpartition("/")
        yield layer if name == "kernel" else f"{layer}/{name}"


def signal_to_noise(net: Network, *, ax: Axes | None = None) -> Axes:
    """Plots each kernel's `|mean| / standard deviation`. Entries left of 1 could be pruned.

    Args:
        net: A built network with random kernels, or a `BayesianModel`.
        ax: The Matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: If all its kernels are points.

    Examples:
        >>> import keras
        >>> import bayesconv as bc
        >>> net = keras.Sequential([keras.Input((3,)), bc.layers.Dense(2)])
        >>> bc.plots.signal_to_noise(net).figure.savefig("ratios.png")
    """
    ratios = pruning.signal_to_noise(net)
    if not ratios:
        raise checks.refuse("net", "have a kernel that is not a point", net)
    ax = _axes(ax)
    for row, values in enumerate(ratios.values()):
        low, first, middle, third, high = np.quantile(values, [0.05, 0.25, 0.5, 0.75, 0.95])
        ax.hlines([row, row], [low, first], [high, third], linewidths=[1, 7])
        ax.plot(middle, row, "|", color="white", markersize=7)
    ax.axvline(1, linestyle=":", color="gray")
    ax.set_yticks(range(len(ratios)), list(_keras_names(net, ratios)))
    ax.set(
        xscale="log",
        xlabel="Signal-to-noise ratio (5, 25, 50, 75, 95%)",
        ylim=(len(ratios) - 0.5, -0.5),
    )
    return ax
