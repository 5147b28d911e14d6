"""The compiled kernel as a lowering, and where it is the fastest one."""

import math

import tensorflow as tf

from bayesconv.ops import support
from bayesconv.ops.axes import each
from bayesconv.ops.compiled import calls, graphs, library, twins, windows
from bayesconv.ops.ending import Ending
from bayesconv.ops.lowerings import TYPICAL_SIZE
from bayesconv.ops.problem import Problem

# Multiply-adds below which a twin is not worth the time that its tracing takes.
_LEAST_FOR_TWIN = 2e6
# The most floats that are counted on to stay in the cache (800 kB); and the most weights of a 1 × 1
# filter. `benchmarks/ops.py --random` checks this file's thresholds.
_CACHED_FLOATS, _MOST_WEIGHTS = 200_000, 600_000


def lacks(p: Problem) -> str | None:
    """What the kernel needs and does not have, as the end of a message; None if it can run."""
    if p.like.dtype != tf.float32:
        return f"float32. Received: strategy='compiled' with dtype={p.dtype.name}"
    status = library.kernel_status()
    return None if status.in_use else f"the compiled kernel. {status.reason}"


def _size(p: Problem, *names: str) -> int:
    """The product of the named sizes, with a typical size for each that is unknown."""
    return math.prod(p.known([n]) or (3 if n in p.filter else TYPICAL_SIZE) for n in names)


def _work(p: Problem) -> int:
    return _size(p, *p.paired, *p.shared, *p.data, *p.output, *p.filter, "g", "i", "o")


def _is_wide(p: Problem) -> bool:
    """Whether kernels that share an input are to be more output channels of one."""
    # In the other layouts that costs a transposition, which only very few outputs repay.
    is_cheap = p.data_format == "NHWBC" or _size(p, "o") <= 4
    return bool(p.paired) or (is_cheap and p.sizes["g"] == 1)


def is_depthwise(p: Problem) -> bool:
    """Whether each channel has one filter of its own, and they fill a vector of four floats."""
    return _size(p, "i", "o", *(p.shared if _is_wide(p) else [])) == 1 and _size(p, "g") >= 4


def _is_plain_product(p: Problem, is_fused: bool) -> bool:
    """Whether a 1 × 1 filter is a matrix product that TensorFlow does as well, with no copy."""
    inputs, outputs = _size(p, "i"), _size(p, "o", *(p.shared if _is_wide(p) else []))
    if _size(p, *p.filter, "g") > 1 or outputs <= 4:
        return False
    # For one example under AVX2, oneDNN can take a hundred times as long over such a convolution.
    if not p.paired:
        return inputs >= 64 and not is_fused
    return p.data_format == "BNHWC" and (inputs >= 64 or (outputs >= 16 and not is_fused))


def _has_tiles(p: Problem) -> bool:
    """Whether the kernel is likely to take Winograd's transform, and gain much by it."""
    is_dense = max(p.window.strides) == 1 and _size(p, "i") >= 8
    return is_dense and 3 <= _size(p, p.filter[-1]) <= 5


def can_pool(p: Problem, window: tuple[int, ...]) -> bool:
    """Whether a pooling should be part of the op. Tiles hold only pairs of neighbours."""
    spoils_tiles = _has_tiles(p) and (max(window) > 2 or p.window.dilated)
    is_wide = _size(p, "g", "o") >= windows.LEAST_CHANNELS
    return is_wide and not (is_depthwise(p) or spoils_tiles)


def _is_faster(p: Problem, is_fused: bool) -> bool:
    """Whether the kernel should beat TensorFlow's ops on these sizes."""
    if is_depthwise(p):
        return True
    inputs, slides = _size(p, "i"), p.window.slides
    weights = _size(p, *p.filter, "i", "o", *(p.shared if _is_wide(p) else []))
    positions = _size(p, *p.data, *p.output)
    spans = (slide.span(_size(p, f)) for slide, f in zip(slides, p.filter, strict=True))
    is_tiny = weights < 32 or (inputs == 1 and weights < 100 and not p.window.dilated)
    # In three dimensions, TensorFlow is quick only at groups of one input and one output.
    is_tiny &= len(slides) < 3 or _size(p, "i", "o") == 1
    # Winograd's transform saves so much work that it outweighs weights that spill the cache.
    is_tiled = _has_tiles(p) and positions >= 256
    most_weights = _MOST_WEIGHTS if _size(p, *p.filter) == 1 else _CACHED_FLOATS
    return not (
        (_size(p, "g") > 1 and is_tiny)
        or _is_plain_product(p, is_fused)
        or (weights > most_weights and not is_tiled)
        or math.prod(spans) * inputs > _CACHED_FLOATS
        # Packing the weights would take longer than using them.
        or (positions < 32 and weights > 2**14)
    )


def wins(p: Problem, is_fused: bool = False) -> bool:
    """Whether the kernel can run the problem, and should beat the other lowerings."""
    is_worth_tracing = graphs.is_private() or _work(p) >= _LEAST_FOR_TWIN
    is_on_cpu = support.device_of(p.like) == "CPU"
    return is_worth_tracing and _is_faster(p, is_fused) and is_on_cpu and not lacks(p)


def run(p: Problem, ending: Ending = Ending()) -> tf.Tensor:  # noqa: B008 (a tuple)
    """One op, which reads the batch axes where the layout has them."""
    window, rank = p.window, p.window.rank
    batch, wide = (p.paired, p.shared) if _is_wide(p) else (p.shared, [])
    x_axes = [p.data, *each(p.spatial), ["g", "i"]]
    y_axes = [p.data, *each(p.output), ["g", *wide, "o"]]
    kernel_axes, axis = [*each(p.filter), ["i"], y_axes[-1]], -1
    if p.known(batch) != 1:
        axis = {"BNHWC": 0, "NBHWC": 1, "NHWBC": rank + 1}[p.data_format]
        x_axes.insert(axis, p.paired)
        y_axes.insert(axis, batch)
        kernel_axes.insert(0, batch)
    pads: tuple[int, ...]
    padding, pads = window.padding, ()
    if padding not in ("SAME", "CAUSAL"):
        padding, pads = "EXPLICIT", sum(window.pads([0] * rank, [1] * rank), ())
    pool = ending.pool or (1,) * rank
    lanes = library.lanes()
    settings = axis, p.sizes["g"], ending.relu, pool, library.threads(), lanes, ending.ceiling
    order = ending.pads_pool, ending.pools_first, ending.adds_last
    spec = calls.Spec(window.strides, window.dilations, str(padding), pads, *settings, *order)
    bias = library.nothing() if ending.bias is None else ending.bias
    if axis >= 0 and ending.bias is not None:
        bias = tf.broadcast_to(bias, [p.size(batch), p.size(y_axes[-1])])
    elif bias.shape.rank > 1:
        bias = tf.reshape(bias, [-1])
    for name, size in zip(p.output, pool, strict=True):
        p.sizes[name] = windows.pooled_size(p.sizes[name], size, ending.pads_pool)
    call = calls.call if graphs.is_private() else twins.call
    inputs, more = [p.x(x_axes), p.kernel(kernel_axes), bias], (ending.factor, ending.addend)
    if any(each is not None for each in more):
        inputs += [library.nothing() if each is None else each for each in more]
    return p.result(call(calls.OUTPUT, spec, inputs, tuple(map(p.known, y_axes))), y_axes)
