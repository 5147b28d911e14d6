"""The user's own way to train: an optimiser, a further loss, and the length of the run."""

import warnings
from typing import Any, NamedTuple, Self

import keras
import tensorflow as tf

from bayesconv.interop.optimizers import has_loss_weights
from bayesconv.likelihoods.outputs import Outputs
from bayesconv.training import views
from bayesconv.training.scoring import for_probabilities
from bayesconv.utils import checks

# The losses that are a likelihood's NLL, by the end of their names.
_NLLS = ("crossentropy", "meansquarederror", "mse", "poisson")


class Recipe(NamedTuple):
    """The arguments of `fit` that have these names. Each is None unless the user has set it."""

    optimizer: keras.Optimizer | None = None
    loss: Any = None
    epochs: int | None = None
    steps: int | None = None

    @classmethod
    def checked(cls, optimizer: Any, loss: Any, epochs: Any, steps: Any) -> Self:
        if not (optimizer is None or isinstance(optimizer, str | keras.Optimizer)):
            raise checks.refuse("optimizer", "be a Keras optimiser, its name or 'auto'", optimizer)
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            rule = "not scale the loss: pass its `inner_optimizer`, and use bfloat16 or float32"
            raise checks.refuse("optimizer", rule, type(optimizer).__name__)
        if epochs is not None and steps is not None:
            raise checks.refuse("steps", "be None beside `epochs`", steps)
        if not all(
            a is None or isinstance(a, str) or callable(a) for a in keras.tree.flatten(loss)
        ):
            raise checks.refuse("loss", "be a Keras loss, or a dict or list of them", loss)
        return cls(
            None if optimizer == "auto" else keras.optimizers.get(optimizer),
            loss,
            checks.optional_integer(epochs, "epochs"),
            checks.optional_integer(steps, "steps"),
        )

    @property
    def has_length(self) -> bool:
        return bool(self.epochs or self.steps)

    @property
    def is_given(self) -> bool:
        return any(part is not None for part in self)


def _is_nll(loss: Any) -> bool:
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    is_smoothed = getattr(loss, "label_smoothing", 0) > 0
    name = name.lower().replace("_", "")
    return loss is None or (name.endswith(_NLLS) and "focal" not in name and not is_smoothed)


def warn_of_compiled(network: Any, optimizer: Any, loss: Any) -> None:
    """A compiled network's recipe may be that of an earlier task, so it is not taken unasked."""
    if optimizer == "auto" or not getattr(network, "compiled", False):
        return
    unused = ["optimizer"] * (optimizer is None and network.optimizer is not None)
    unused += ["loss"] * (loss is None and not all(map(_is_nll, keras.tree.flatten(network.loss))))
    if unused:
        arguments = ", ".join(f"{name}=network.{name}" for name in unused)
        warnings.warn(
            f"`fit` does not use the {' or the '.join(unused)} that the network was compiled with. "
            f"Pass `{arguments}` to train that way, or `optimizer='auto'` to leave it to `fit`.",
            stacklevel=3,
        )
    if has_loss_weights(network):
        warnings.warn(
            "`fit` does not use the `loss_weights` that the network was compiled with. Weigh the "
            "outputs by a `sample_weight` for each.",
            stacklevel=3,
        )


class AddedLoss:
    """The user's `loss`, which sees the targets and the predictive mean, as in `BayesianModel`."""

    def __init__(self, loss: Any, outputs: Outputs) -> None:
        self._outputs, self._models = outputs, dict[int, keras.Model]()
        for index, own in enumerate(outputs.flat(for_probabilities(loss), "loss")):
            if own is not None:
                # A compiled model reads names and functions, and matches ranks, as users expect.
                self._models[index] = keras.Model()
                self._models[index].compile(None, own)

    def __call__(self, params: list[tf.Tensor], y: Any, sample_weight: Any) -> tf.Tensor:
        """That of one member, whose likelihoods have the parameters `[1, batch, ...]`."""
        outputs, terms = self._outputs, []
        each = outputs.likelihoods, params, *outputs.targets(y, sample_weight)
        observed = outputs.observe(params, y, sample_weight)
        for index, model in self._models.items():
            likelihood, own, target, weights = (column[index] for column in each)
            mean = likelihood.in_output_layout(likelihood.mean(own)[0])
            given = views.KerasView(likelihood, target, mean, weights)
            view = views.completed(given, None, observed[index], None)
            if view.has_gaps:
                views.warn_of_gaps("The `loss`")
            terms.append(model.compute_loss(None, view.y, view.mean, view.weights))
        return tf.add_n(terms)
