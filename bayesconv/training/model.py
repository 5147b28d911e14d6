"""A network and a likelihood behind Keras's `compile`, `fit`, `predict` and `save`."""

import contextlib
import copy
import inspect
import json
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from bayesconv.engine import live
from bayesconv.engine.program import Program
from bayesconv.engine.snapshot import Snapshot
from bayesconv.engine.weight_source import DEFAULT_BUDGET, WeightSource
from bayesconv.interop import epochs, workers
from bayesconv.likelihoods import LikelihoodArgument
from bayesconv.network import structure, table
from bayesconv.prediction.prediction import Predictions
from bayesconv.prediction.sampling import Sampling
from bayesconv.predictors import sharding, tiling
from bayesconv.predictors.draws import Draws, sampled_as
from bayesconv.predictors.predictor import with_schema
from bayesconv.predictors.sizes import Shapes
from bayesconv.training import continual, sample, summary, update
from bayesconv.training.adaptation import Adaptation
from bayesconv.training.collapse import CollapseWarning
from bayesconv.training.elbo import ElboSteps
from bayesconv.training.saving import SafeSaving
from bayesconv.training.scoring import NO_LOSS, for_probabilities
from bayesconv.utils import arrays, checks, config, data, versions
from bayesconv.utils.arrays import widen
from bayesconv.utils.schema import Schema
from bayesconv.utils.types import Arrays, Data, Network, Strategy, Tensors
from bayesconv.weights.current_pass import current_pass
from bayesconv.weights.posteriors import Point

# So many know a predictive mean to a sixth of the draws' standard deviation.
DEFAULT_DRAWS = 32


@config.register
class BayesianModel(ElboSteps, SafeSaving):
    """Trains a network by variational inference, and predicts with uncertainty.

    `loss = nll + kl_weight * KL / dataset_size`, plus Keras's regularisers and any `loss=` given to
    `compile`. `nll` is summed over an example's elements, then averaged over examples and draws.
    The added terms count once for each element, so they weigh as they do in plain Keras. That
    `loss=`, and `metrics=`, see the predictive mean of the step's draws. Those that are set to
    `from_logits` are told that they get probabilities.

    In validation and in `evaluate`, `nll` and the metrics are those of the mixture of
    `validation_draws` draws, the same each time. `val_loss` leaves out the KL, so that Keras's
    callbacks pick the model that predicts best.

    Args:
        network: A Keras model that holds our layers or comes from `convert`. For classes it ends in
            logits.
        likelihood: A name or a `Likelihood`; a dict of them for a network with several outputs.
        dataset_size: The number of training examples. `fit` infers it from arrays.
        draws: Weight draws per training step, rounded up to a multiple of the members.
        kl_weight: 1 is the true ELBO; less tempers the posterior.
        validation_draws: Draws per validation step, rounded up as `draws` is.
        **kwargs: Those of `keras.Model`, such as `name`.

    Attributes:
        network: The wrapped network.

    Raises:
        ValueError: If the network has no random weight, or its outputs do not suit the likelihood.

    References:
        Blundell et al. (2015). Weight uncertainty in neural networks.

    Examples:
        >>> import keras
        >>> import numpy as np
        >>> import bayesconv as bc
        >>> net = keras.Sequential([keras.Input((3,)), bc.layers.Dense(2)])
        >>> x = np.random.default_rng(0).normal(size=(100, 3))
        >>> model = bc.BayesianModel(net, "categorical")
        >>> model.compile("adam")
        >>> history = model.fit(x, x[:, 0] > 0, epochs=2, verbose=0)
        >>> model.predict_distribution(x[:4])
        <Prediction: Categorical, mean of shape (4, 2), 32 draws>
    """

    def __init__(
        self,
        network: Network,
        likelihood: LikelihoodArgument = "categorical",
        dataset_size: int | None = None,
        draws: int = 1,
        kl_weight: float = 1.0,
        *,
        validation_draws: int = 16,
        **kwargs: Any,
    ) -> None:
        config.check_format(kwargs.pop("format_version", config.FORMAT_VERSION))
        inferred = kwargs.pop("inferred_size", None)
        super().__init__(network, likelihood, draws, validation_draws, **kwargs)
        self.kl_weight = kl_weight
        # Whether `train_function` has class weights, and the one that differs in that, if made.
        self._other_step: tuple[bool, Any] = (False, None)
        # False under weights from before format 6, which go on predicting what they did.
        self._corrects_information = True
        self._adaptation = Adaptation(self._outputs, self._noise, self._kept_back)
        self._inferred_size: int | None
        self.set_dataset_size(dataset_size)
        if dataset_size is None and inferred is not None:
            self.kl_scale.set(inferred)
            self._inferred_size = inferred
        self._members()  # Refuses a network with no random weight, or whose members disagree.
        if self.network.built:
            self._build_for(structure.input_specs(self.network))

    @property
    def distribute_strategy(self) -> Strategy:
        """The strategy in whose scope the model was made."""
        return workers.for_keras(super().distribute_strategy)

    @property
    def kl_weight(self) -> keras.Variable:
        """A variable: set it, or `assign` to it, and even a compiled `fit` follows."""
        return self._kl_weight

    @kl_weight.setter
    def kl_weight(self, value: float) -> None:
        self._kl_weight.assign(checks.positive(value, "kl_weight", or_zero=True))

    @property
    def dataset_size(self) -> int | None:
        """The size that was given, or else the one that the last `fit` inferred."""
        return self.kl_scale.dataset_size

    @dataset_size.setter
    def dataset_size(self, value: int | None) -> None:
        self.set_dataset_size(value)

    def set_dataset_size(self, n: int | None) -> None:
        """Fixes the number of training examples, by which the KL is divided.

        Args:
            n: That number; None lets `fit` infer it again.
        """
        # TensorFlow skips a property's setter when the value is the one that the getter gives.
        self._given_size = checks.optional_integer(n, "dataset_size")
        self._inferred_size = None
        if self._given_size is not None:
            self._require_size(self._given_size)

    def _network_size(self) -> int | None:
        """The size that `set_dataset_size` gave the network, if any."""
        return table.require_owners(self.network, built=False)[0][1].kl_scale.dataset_size

    def _require_size(self, size: int | None) -> None:
        size = size or self._network_size()
        if size is None:
            raise ValueError(
                "The KL cannot be scaled without the number of training examples, which only `fit` "
                "on arrays can infer. Pass `dataset_size=` to `BayesianModel`, or call "
                "`bayesconv.set_dataset_size(model, n)`. Received: dataset_size=None"
            )
        if size != self.dataset_size:
            self.kl_scale.set(size)
        self._bound_scales()

    def call(self, inputs: Tensors, training: bool | None = None) -> Tensors:
        """The predictive mean: over the draws of one step in training, else over 32.

        As a layer of another Bayesian network, it gives the mean under that network's draw.

        Args:
            inputs: A batch, `[n, ...]`.
            training: Keras's flag.
        """
        if current_pass.get() is not None:
            pairs = zip(
                self._outputs.likelihoods, self._outputs.flat(self.network(inputs)), strict=True
            )
            means = [
                each.in_output_layout(each.mean(each.parameters(widen(y)))) for each, y in pairs
            ]
            return self._outputs.pack(means)
        program = self._program(inputs := data.to_tensors(inputs))
        if training:
            return self._outputs.pack(self._means(self._forward(program, inputs, True)[0]))
        place, first = program.owners[0]
        count, seed = self._default_draws(program, inputs), first.next_seed(place)
        if tf.executing_eagerly() and not program.states:
            params = self._outputs.parameters(Snapshot.of_posterior(program, count, seed)(inputs))
        else:
            params = self._predictive(program, inputs, count, seed)
        return self._outputs.pack(self._means(params))

    def _build_optimizer(self) -> None:
        """A step that makes variables is traced twice, which takes minutes for a large network."""
        whole = all(layer.built for layer in structure.walk(self.network))
        if whole and self.optimizer is not None and not self.optimizer.built:
            with self.distribute_strategy.scope():
                self.optimizer.build(self.trainable_weights)

    def make_train_function(self, force: bool = False) -> None:
        self._require_size(self.dataset_size)
        if force or self.train_function is None:  # type: ignore[has-type]
            self._build_optimizer()
            super().make_train_function(force=True)
            self.train_function: Any = self._watched(self.train_function, True)

    def make_test_function(self, force: bool = False) -> None:
        self._require_size(self.dataset_size)
        if force or self.test_function is None:  # type: ignore[has-type]
            self._seen.tested.clear()
            super().make_test_function(force=True)
            self.test_function: Any = self._watched(self.test_function, False)

    def _drop_stale_test_step(self) -> None:
        """Keras's compiled step would outlive a change to the network."""
        if self._seen.tested and not self._fitting.is_on:
            program = self._present_program()
            if not all(then and program.trace(x).identity == then for x, then in self._seen.tested):
                self.test_function = None

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Keras's `compile`. Without a `loss`, `loss_weights` weigh the likelihoods.

        Args:
            *args: Keras's arguments, such as the optimiser. No `loss` is needed.
            **kwargs: The same, by name.
        """
        options = _by_name(keras.Model.compile, args, kwargs)
        given = options.get("loss_weights") if options.get("loss") is None else None
        for value in [] if given is None else keras.tree.flatten(given):
            checks.positive(value, "loss_weights", or_zero=True)
        for name in options.keys() & {"loss", "metrics", "weighted_metrics"}:
            options[name] = for_probabilities(options[name])
        super().compile(**options)
        self.loss = NO_LOSS if options.get("loss") is None else options["loss"]
        self._other_step, self._output_weights.given = (False, None), given

    def compile_from_config(self, config: dict[str, Any]) -> None:
        # Keras's own does nothing once `compile` is overridden, which would lose the optimiser.
        self.compile(**keras.saving.deserialize_keras_object(versions.readable(config)))
        if self.built and self.optimizer is not None:
            self.optimizer.build(self.trainable_weights)

    def fit(
        self, x: Data | None = None, y: Arrays | None = None, *args: Any, **kwargs: Any
    ) -> keras.callbacks.History:
        """Keras's `fit`. It checks arrays first, and learns the dataset size from them.

        The first call also fits the default priors and bounds to the units of the data. To learn
        from new examples without the old ones, use `update`.

        A regression with fewer than four targets for each weight has its noise scale fitted to the
        validation data. Without any, a fifth of the rows, and at most about 200, are kept from
        training for that.

        Args:
            x: The inputs: arrays `[n, ...]`, or a batched dataset that yields the targets too. A
                dataset needs a `dataset_size`.
            y: The targets of arrays.
            *args: Keras's further arguments, such as `epochs` and `validation_data`.
            **kwargs: The same, by name.

        Returns:
            Keras's `History`, with `loss`, `nll` and `kl`.

        Raises:
            ValueError: For targets that the likelihood cannot have, or an unknown dataset size.
        """
        options = _by_name(keras.Model.fit, (x, y, *args), kwargs)
        schema = self.schema.or_of(x, y)
        x, y, options["sample_weight"] = schema.weighted(x, y, options.get("sample_weight"))
        wanted, self._corrects_information = self._adaptation.sample_size, True
        batch_size, validation = options.get("batch_size") or 32, None
        if data.is_stream(x):
            self._require_size(self._given_size)
            seen, x = sample.of_stream(x, wanted) if wanted else (None, x)
        else:
            x, y, options["sample_weight"] = _for_keras(x, y, options["sample_weight"])
            split = 0 if options.get("validation_data") else options.get("validation_split")
            given = data.Batch(x, y, options["sample_weight"])
            seen, validation = self._samples(given, split or 0, batch_size)
        self.schema = schema
        if (held := options.get("validation_data")) is not None:
            validation, options["validation_data"] = self._validation(held, batch_size)
        if held is not None or options.get("validation_split"):
            self._drop_stale_test_step()
        ours = [
            CollapseWarning(self._adaptation.nll_of_guess),
            *update.rule_of(getattr(self, "optimizer", None)).callbacks(),
        ]
        tunings = []
        if seen and self.compiled:
            with self.distribute_strategy.scope():
                program = self._program(seen.rows.x)
            tunings = self._adaptation.begin(program, seen, validation, self.distribute_strategy)
        ours += tunings
        options |= {"x": x, "y": y, "callbacks": _joined(ours, options.get("callbacks"))}
        _minimise_ours(theirs := getattr(options["callbacks"], "callbacks", options["callbacks"]))
        # Several steps at once, or several replicas, would read past the end of an epoch.
        at_once = self.steps_per_execution * self.distribute_strategy.num_replicas_in_sync
        if not data.is_stream(x):
            options = epochs.as_dataset(
                options, at_once == 1 and not options.get("steps_per_epoch")
            )
        try:
            with self._weighting(options.pop("class_weight", None)), self._fitting.on():
                history = super().fit(**options)
        finally:
            self._kept_back.release()
        # Early stopping restores earlier weights, and their scale, after our callbacks are done.
        if any(getattr(each, "restore_best_weights", False) for each in theirs):
            for tuning in tunings:
                tuning.fit_noise_scale()
        return history

    def _samples(
        self, given: data.Batch, split: float, batch_size: int
    ) -> tuple[sample.TrainingSample | None, sample.TrainingSample | None]:
        """Checks and counts arrays. Returns any samples needed of the two parts of their split."""
        if given.y is None:
            raise ValueError("`y` must hold the targets of the arrays `x`. Received: y=None")
        self._check_arrays(*given)
        length = data.length(given.x)
        total = max(1, math.floor(length * (1.0 - split)))
        self._require_size(self._given_size or self._inferred(total))

        def taken(span: range, most: int) -> sample.TrainingSample | None:
            return sample.of_arrays(given, span, batch_size, most) if span and most else None

        sizes = self._adaptation.sample_size, self._adaptation.validation_size
        return taken(range(total), sizes[0]), taken(range(total, length), sizes[1])

    def _validation(self, held: Any, batch_size: int) -> tuple[sample.TrainingSample | None, Any]:
        """Any sample that is needed of the `validation_data`, and all of it for Keras."""
        most = self._adaptation.validation_size
        if not isinstance(held, tuple | list):
            return sample.of_stream(held, most) if most else (None, held)
        held = _for_keras(*self.schema.arranged_set(held))
        if not most or len(held) not in (2, 3):
            return None, held
        self._check_arrays(*(given := data.Batch(*held)))
        return sample.of_arrays(given, range(data.length(given.x)), batch_size, most), held

    def _inferred(self, examples: int) -> int:
        if 2 * examples < (self._inferred_size or 0):
            raise ValueError(
                f"`x` must hold most of the {self._inferred_size} examples that this model has "
                "learned from, since `fit` forgets those that it is not given. To add new examples "
                "to the old, call `model.update(x, y)`. To move on to these alone, first call "
                f"`model.set_dataset_size({examples})`. Received: {examples} examples"
            )
        self._inferred_size = examples
        return examples

    def update(
        self,
        x: Data,
        y: Arrays | None = None,
        sample_weight: Arrays | None = None,
        *,
        replay: tuple[Arrays, ...] | None = None,
        seed: int | None = 0,
    ) -> Self:
        """Learns from new examples without the old ones: the posterior so far is the prior.

        The Gaussian posteriors move and narrow, a learned noise scale is pooled with the new
        errors, and `dataset_size` grows. Points and ordinary variables stay as they are. It needs
        no optimiser, and all that it learns is saved with the weights.

        Args:
            x: The new inputs: arrays, or a batched dataset that yields their targets too.
            y: The targets of arrays.
            sample_weight: As in `fit`.
            replay: `(x, y)` of a few old examples, which help a network not to forget.
            seed: Fixes the draws that it trains on.

        Returns:
            This model.

        References:
            Nguyen et al. (2018). Variational continual learning.
        """
        new, old = continual.read(
            *self.schema.weighted(x, y, sample_weight), self.schema.arranged_set(replay)
        )
        program = self._program(new[0].x)
        for batch in new + old:
            self._check_arrays(*batch)
        known = self.dataset_size or self._adaptation.examples
        if not known:
            raise ValueError(
                "`update` needs a model that has learned from some data: call `fit` first, or for "
                "weights trained elsewhere, `set_dataset_size`. Received: dataset_size=None"
            )
        weight = checks.positive(float(self.kl_weight.numpy()), "kl_weight")
        count = continual.Update(program, self._outputs, weight, seed).learn(new, old, known)
        self._given_size, self._inferred_size = self._given_size and known + count, known + count
        self._require_size(known + count)
        return self

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        self._adaptation.save(store, self.dataset_size)
        store["corrects_information"] = np.array(int(self._corrects_information))
        store["schema"] = np.frombuffer(json.dumps(self.schema.get_config()).encode(), "uint8")

    def load_own_variables(self, store: Any) -> None:
        entries = {name: np.array(store[name]) for name in list(store.keys())}
        self._corrects_information = bool(entries.pop("corrects_information", False))
        saved = entries.pop("schema", None)
        self.schema = Schema() if saved is None else Schema.from_config(json.loads(bytes(saved)))
        super().load_own_variables(self._adaptation.load(entries))

    def evaluate(
        self, x: Data | None = None, y: Arrays | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Keras's `evaluate`, for any arrays that `fit` takes.

        Args:
            x: The inputs: arrays `[n, ...]`, or a batched dataset that yields the targets too.
            y: The targets of arrays.
            *args: Keras's further arguments.
            **kwargs: The same, by name.

        Returns:
            The loss and the metrics, under the mixture of `validation_draws` draws.
        """
        options = _by_name(keras.Model.evaluate, (x, y, *args), kwargs)
        if not data.is_stream(x):
            given = self.schema.weighted(x, y, options.get("sample_weight"))
            options["x"], options["y"], options["sample_weight"] = _for_keras(*given)
        self._drop_stale_test_step()
        return super().evaluate(**options)

    def _check_arrays(self, x: Arrays, y: Arrays, sample_weight: Arrays | None) -> None:
        data.count([arrays.each_input(arrays.lazily, x), y], "x` and `y")
        plain = None
        for batch in data.labelled(x, y, sample_weight):
            plain = plain or Snapshot.at_means(self._program(batch.x))
            weights = self._outputs.under_masks(batch.sample_weight, plain.masks(batch.x))
            self._outputs.check_targets(plain.trace(batch.x).heads, batch.y, weights)

    @contextlib.contextmanager
    def _weighting(self, class_weight: Any) -> Iterator[None]:
        """Applies `class_weight` per element. Keras would read per-pixel labels as one-hot rows."""
        self._class_weights.set(class_weight)
        self._use_step(class_weight is not None)
        try:
            yield
        finally:
            self._class_weights.set(None)
            self._use_step(False)

    def _use_step(self, weighted: bool) -> None:
        is_weighted, other = self._other_step
        if weighted != is_weighted:
            self._other_step, self.train_function = (weighted, self.train_function), other

    def train_on_batch(
        self,
        x: Arrays,
        y: Arrays | None = None,
        sample_weight: Arrays | None = None,
        class_weight: dict[int, float] | None = None,
        return_dict: bool = False,
    ) -> float | list[float] | dict[str, float]:
        update.rule_of(getattr(self, "optimizer", None)).check_outside_fit()
        with self._weighting(class_weight):
            given = self.schema.weighted(x, y, sample_weight)
            return super().train_on_batch(*given, return_dict=return_dict)

    def test_on_batch(
        self,
        x: Arrays,
        y: Arrays | None = None,
        sample_weight: Arrays | None = None,
        return_dict: bool = False,
    ) -> Any:
        return super().test_on_batch(*self.schema.weighted(x, y, sample_weight), return_dict)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(self.schema.arranged(inputs)[0], *args, **kwargs)

    def _default_draws(self, program: Program, x: Arrays | None) -> int:
        """One per member if a second could only repeat the first, on inputs like `x`."""
        return self._whole_rounds(DEFAULT_DRAWS if self._varies(program, x) else 1)

    def draw(
        self,
        draws: int | None = None,
        seed: int | None = None,
        *,
        memory_budget: int = DEFAULT_BUDGET,
    ) -> Draws:
        """Draws from the posterior.

        Args:
            draws: By default 32, rounded up so that each member has as many. Where nothing is
                random, neither a weight nor any dropout that stays on, one each.
            seed: Gives the same draws as in `draw_weights` and `sample_outputs`.
            memory_budget: In bytes. Draws that do not fit in half of it are remade when needed.

        Returns:
            A snapshot that predicts, calibrates, saves and exports.
        """
        table.require_owners(self.network)
        (program := self._present_program()).like = self._seen.inputs
        return self._draw(program, None, draws, seed, memory_budget)

    def _draw(
        self, program: Program, x: Arrays | None, draws: int | None, seed: int | None, budget: int
    ) -> Draws:
        count = self._default_draws(program, x) if draws is None else draws
        snapshot = Snapshot.of_posterior(program, count, seed, budget)
        origin = np.arange(count) % (table.members(program.owners) or 1)
        made = with_schema(
            Draws(self.network, snapshot, self.likelihood, origin=origin), self.schema
        )
        points = all(isinstance(weight.posterior, Point) for weight in program.own.values())
        is_sample = not points or (draws is None and count > self._members())
        return sampled_as(made, Sampling(is_sample and self._corrects_information))

    def predict_distribution(
        self,
        x: Data,
        draws: int | None = None,
        seed: int | None = None,
        *,
        memory_budget: int = DEFAULT_BUDGET,
        **options: Any,
    ) -> Predictions:
        """Predicts with uncertainty, under fresh draws. To predict often, hold those of `draw`.

        Args:
            x: An array `[n, ...]`, a dict or list of arrays, or a batched `tf.data.Dataset`.
            draws: How many; by default 32, as in `draw`.
            seed: Fixes them.
            memory_budget: The bytes that weights and chunks of work may take.
            **options: Those of `Draws.predict_distribution`, such as `tile`.

        Returns:
            A `Prediction`; a dict or list of them for several outputs.
        """
        seed = sharding.common_seed(options.get("strategy"), seed)
        structure.refuse_list_of_examples(self.network, x)
        first, x = data.peek(self.schema.arranged(x)[0])
        if (tile := options.get("tile")) is not None:
            # The network may not take the whole, and is built for a tile if need be.
            shapes = Shapes(first, self._outputs.likelihoods[0].axis)
            sizes = tuple(map(min, tiling.sizes_of(shapes, tile), shapes.sizes))
            first = None if self.network.built else shapes.blank(sizes)
        try:
            program = self._present_program() if first is None else self._program(first)
        except ValueError:
            if not self.network.built:
                raise
            # The draws pad sizes that the network refuses, and report anything else.
            program, first = self._present_program(), None
        program.lasts = False
        made = self._draw(program, first, draws, seed, memory_budget)
        if not program.states:
            return made.predict_distribution(x, **options)
        x = data.concatenate(list(data.blocks(x)))
        prediction = made.predict_distribution(x, **options)
        # As in Keras, the next call goes on from here; with the state that the mean weights leave.
        means = WeightSource.at_means(program.own).take(0, 1)
        for batch in data.Batch(x).split(program.states[0].shape[0]):
            live.run(program, program.own, data.to_tensors(batch.x), means, 1, seeds={})
        return prediction

    def evaluate_distribution(
        self,
        x: Data,
        y: Arrays | None = None,
        draws: int | None = None,
        seed: int | None = None,
        *,
        memory_budget: int = DEFAULT_BUDGET,
        **options: Any,
    ) -> Any:
        """Predicts labelled data under fresh draws, and scores it.

        Args:
            x: An array `[n, ...]`, a dict or list of arrays, or a batched `tf.data.Dataset`.
            y: The targets of arrays.
            draws: How many; by default 32, as in `draw`.
            seed: Fixes them.
            memory_budget: The bytes that weights and chunks of work may take.
            **options: Those of `Draws.evaluate`, such as `mask`.

        Returns:
            The scores of `metrics.report`.
        """
        seed = sharding.common_seed(options.get("strategy"), seed)
        return self.draw(draws, seed, memory_budget=memory_budget).evaluate(x, y, **options)

    def predict(
        self,
        x: Data,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        callbacks: None = None,
        **options: Any,
    ) -> Arrays:
        """Predicts the mean over fresh draws.

        Args:
            x: An array `[n, ...]`, a dict or list of arrays, or a batched `tf.data.Dataset`.
            batch_size: Examples per chunk; by default chosen for the device.
            verbose: Show a progress bar on long runs.
            steps: Stop after so many batches.
            callbacks: Must be None, since prediction does not run by steps.
            **options: Those of `predict_distribution`, such as `seed`.

        Returns:
            The class probabilities or the mean targets, `[n, ...]`.
        """
        if callbacks:
            raise checks.refuse("callbacks", "be None: prediction does not run by steps", callbacks)
        if steps is not None:
            x = data.first_batches(self.schema.arranged(x)[0], steps, batch_size or 32)
        options = dict(batch_size=batch_size, verbose=bool(verbose), keep_draws=False) | options
        return keras.tree.map_structure(lambda p: p.mean, self.predict_distribution(x, **options))

    def predict_on_batch(self, x: Arrays) -> Arrays:
        return self.predict(x, verbose=False)

    def summary(self, *args: Any, **kwargs: Any) -> None:
        """Prints the network's summary, then its random weights and the bounds on their scales.

        Args:
            *args: The arguments of Keras's `summary`.
            **kwargs: The same, by name.
        """
        options = _by_name(keras.Model.summary, args, kwargs)
        lines = summary.random_weights(self.network, self.dataset_size or self._network_size())
        if isinstance(self.network, keras.Model):
            structure.innermost(self.network).summary(**options)
        show: Callable[[str], None] = options.get("print_fn") or print
        settings = f"dataset_size={self.dataset_size}, kl_weight={self.kl_weight.numpy():g}"
        show("\n".join([*lines, settings]))

    def get_config(self) -> dict[str, Any]:
        serialize = keras.saving.serialize_keras_object
        return {
            "name": self.name,
            "network": serialize(self.network),
            "likelihood": self._outputs.pack(list(map(serialize, self._outputs.likelihoods))),
            "dataset_size": self._given_size,
            "inferred_size": self.dataset_size,
            "draws": self.draws,
            "validation_draws": self.validation_draws,
            "kl_weight": float(self._kl_weight.numpy()),
            "format_version": config.FORMAT_VERSION,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "BayesianModel":
        config = versions.readable(config)
        network = keras.saving.deserialize_keras_object(config["network"], custom_objects)
        return cls(**config | {"network": network})


def _for_keras(*parts: Arrays | None) -> tuple[Any, ...]:
    return tuple(None if a is None else arrays.map_arrays(arrays.for_keras, a) for a in parts)


def _minimise_ours(callbacks: list[keras.callbacks.Callback]) -> None:
    """Keras knows which way is better only for `loss` and for the metrics of `compile`."""
    for callback in callbacks:
        monitor = str(getattr(callback, "monitor", None)).removeprefix("val_")
        if monitor in ("nll", "kl") and getattr(callback, "mode", None) == "auto":
            callback.mode = "min"


def _joined(ours: list[keras.callbacks.Callback], given: Any) -> Any:
    """Our callbacks and the user's, in the form in which the user gave them."""
    if not isinstance(given, keras.callbacks.CallbackList):
        return [*ours, *([] if given is None else keras.tree.flatten(given))]
    both = copy.copy(given)
    both.callbacks = [*ours, *given.callbacks]
    for callback in ours:
        callback.set_model(given.model)
        callback.set_params(given.params)
    return both


def _by_name(method: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments of a call of one of Keras's methods, all as keywords."""
    given = inspect.signature(method).bind(None, *args, **kwargs).arguments
    others = given.pop("kwargs", {})
    return {name: value for name, value in given.items() if name != "self"} | others
