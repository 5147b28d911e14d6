"""What `inference.moments` returns."""

from typing import Any, NoReturn, Self

import keras

from bayesconv.likelihoods import Likelihoods
from bayesconv.predictors.moments.plan import Plan
from bayesconv.predictors.moments.readout import Readout
from bayesconv.predictors.predictor import Predictor
from bayesconv.storage import container
from bayesconv.utils.types import Network, Tensors
from bayesconv.weights.spec import Moments


class MomentPredictor(Predictor):
    """Predicts with uncertainty in one pass of means and variances. `moments` makes these.

    It has the methods of `Draws`, and gives the same answer each time. Its draws are fixed points
    that stand for each element's own distribution. They say nothing of how elements vary together,
    so joint probabilities are refused. Before `load`, register any rules of yours.

    Args:
        plan: The network as steps on means and variances, with their fitted corrections.
        likelihood: The observation model.
        readouts: For each output, how its moments become fixed points.

    Attributes:
        diagnostics: How it agrees with 128 real draws, on examples that it was not fitted to: the
            `mean_error`; `equivalent_draws`, how many draws would have that error, up to 128; and
            for `epistemic`, the `epistemic_ratio` of the means, the `epistemic_error` as a share of
            that mean, and the `rank_correlation`.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> net = keras.Sequential([keras.Input((3,)), bc.layers.Dense(2)])
        >>> x = np.random.default_rng(0).normal(size=(100, 3))
        >>> bc.inference.moments(bc.BayesianModel(net), x, seed=0).save("fast.h5")
        >>> bc.inference.MomentPredictor.load("fast.h5").predict_distribution(x).mean.shape
        (100, 2)
    """

    is_joint, _kind = False, "MomentPredictor"

    def __init__(self, plan: Plan, likelihood: Likelihoods, readouts: list[Readout]) -> None:
        self._plan, self._readouts = plan, readouts
        super().__init__(plan.network, likelihood)

    def forward(self, network: Network, x: Tensors) -> Tensors:
        plan = self._plan
        values = plan.moments(list(map(Moments, plan.in_order(x))))
        each = zip(keras.tree.flatten(plan.outputs), self._readouts, plan.axes, strict=True)
        outputs = [readout(values[number], axis) for number, readout, axis in each]
        return keras.tree.pack_sequence_as(plan.outputs, outputs)

    def map(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuses, since this needs whole draws.

        Args:
            *args: Ignored.
            **kwargs: Ignored.
        """
        raise ValueError(
            "Each of `map` and `rollout` needs whole draws of the network, and moments hold only "
            "each element's own mean and variance. Call it on `model.draw()`."
        )

    rollout = map

    def _numbers(self) -> Any:
        return super()._numbers(), self._readouts

    def _write(self, file: container.Writer) -> None:
        for index, node in enumerate(self._plan.corrected):
            file.array(f"corrections/{index}", [node.gain, node.shift])
        for index, (points, slopes) in enumerate(self._readouts):
            file.array(f"points/{index}", points)
            file.array(f"tilts/{index}", slopes)

    @classmethod
    def _read(
        cls, file: container.Reader, network: Network, likelihood: Likelihoods, budget: int
    ) -> Self:
        (plan := Plan(network)).add_corrections(likelihood)
        nodes, readouts = plan.corrected, []
        file.require(len(file.names("corrections")) == len(nodes), "its corrections do not fit")
        for index, node in enumerate(nodes):
            node.gain, node.shift = file.array(f"corrections/{index}")
        for index in range(len(plan.axes)):
            points = file.array(f"points/{index}")
            readouts.append(Readout(points, file.shaped(f"tilts/{index}", (5, points.shape[-1]))))
        return cls(plan, likelihood, readouts)
