"""What a Keras user expects of masks, named targets, callbacks, checkpoints and optimisers."""

import keras
import numpy as np
import pytest
import sklearn.pipeline  # noqa: F401  An older Keras uses it without importing it.
import tensorflow as tf
from scipy import stats
from sklearn.model_selection import cross_val_score

import bayesconv as bc
from tests.helpers import assert_same, cnn, compiled, images, normal, slow
from tests.training.test_training import SHARP, frozen_fit

B, L = bc.layers, keras.layers
POINT = {"posterior": "point"}


def padded():
    """Series whose last steps are padding, and labels that differ only there."""
    x, y = normal(12, 5, 2), np.arange(60).reshape(12, 5) % 3
    x[::2, 3:] = 0
    is_real = x.any(-1)
    return x, y, np.where(is_real, y, (y + 1) % 3), is_real


def masking(*layers):
    return keras.Sequential([keras.Input((5, 2)), L.Masking(), *layers])


@pytest.mark.slow
@pytest.mark.parametrize("draws", [1, 2])
def test_the_labels_of_masked_steps_change_nothing(draws):
    x, y, other, is_real = padded()
    model = bc.BayesianModel(masking(L.Dense(4, "tanh"), B.Dense(3, **SHARP)), draws=draws)

    def logs(labels):
        metrics = ["accuracy", keras.metrics.MeanIoU(3, sparse_y_pred=False, name="iou")]
        options = {"metrics": metrics, "loss": "sparse_categorical_crossentropy"}
        return frozen_fit(model, x, labels, validation_data=(x, labels), compile=options)

    found, p = logs(y), model.predict_distribution(x, 2, seed=0)
    assert_same(logs(np.where(is_real, y, -1)), found)
    iou = keras.metrics.MeanIoU(3)(y[is_real], p.labels[is_real])
    assert_same([found["accuracy"], found["iou"]], [(p.labels == y)[is_real].mean(), iou])
    terms = np.take_along_axis(p.class_log_probs, y[..., None], -1)[..., 0]
    assert_same(found["nll"], -terms[is_real].sum() / 12)
    assert bc.metrics.report(p, other) == bc.metrics.report(p, y, mask=is_real)
    assert_same(bc.metrics.nll(p, other), -terms[is_real].mean())


def test_masks_hold_in_the_other_methods():
    x, y, other, is_real = padded()
    stock = masking(L.Dense(3, "softmax"))
    bare = keras.Sequential([keras.Input((5, 2)), L.Dense(3)])
    bare.set_weights(stock.get_weights())
    options = {
        "likelihood": "categorical",
        "curvature": "diagonal",
        "prior_precision": 1,
        "seed": 0,
    }
    draws = bc.inference.laplace(masking(*bare.layers), x, **options)
    weighted = bc.inference.laplace(masking(*bare.layers), x, sample_weight=is_real, **options)
    unmasked = bc.inference.laplace(bare, x, sample_weight=is_real, **options | {"draws": 4000})
    assert_same(draws.weights, weighted.weights)
    spread = bc.inference.laplace(masking(*bare.layers), x, **options | {"draws": 4000}).weights
    # 2,000 independent draws know a deviation to 1.6%. Counting the padding would move it by 9%.
    assert_same(
        np.std(spread["1/bias"], 0) / np.std(unmasked.weights["0/bias"], 0), np.ones(3), 0.035
    )
    assert draws.calibrate(x, y).diagnostics == draws.calibrate(x, other).diagnostics
    targets = [bc.inference.LogPosterior(stock, x, t, likelihood="categorical") for t in (y, other)]
    states = targets[0].initial_states(2, seed=0, jitter=0.1)
    assert_same(*(target(states, [0, 1, 2]) for target in targets))


def two_heads(as_dict=False):
    inputs = keras.Input((2,))
    heads = {name: B.Dense(1, name=name, **POINT)(inputs) for name in ("price", "age")}
    return keras.Model(inputs, heads if as_dict else list(heads.values()))


def test_named_targets_reach_their_outputs_in_every_method():
    net, x = two_heads(), normal(8, 2)
    y = dict(zip(["price", "age"], map(np.asarray, net(x)), strict=True))
    both = [bc.likelihoods.Gaussian(1.0), bc.likelihoods.Gaussian(2.0)]
    model = bc.BayesianModel(net, both)
    assert_same(frozen_fit(model, x, y)["nll"], -stats.norm.logpdf(0, 0, [1, 2]).sum())
    forms = (y, [y["price"], y["age"]])
    targets = [bc.inference.LogPosterior(model, x, form) for form in forms]
    assert_same(*(target(target.initial_states(1, seed=0)) for target in targets))
    assert model.draw().calibrate(x, y).diagnostics["0_noise_scale"] < 1e-3
    with pytest.raises(ValueError, match=r"for \['a', 'b'\], where .* \['price', 'age'\]"):
        model.fit(x, {"a": y["age"], "b": y["price"]})


def test_loss_weights_weigh_the_likelihoods_and_are_saved(tmp_path):
    net, x, y = two_heads(), normal(8, 2), [normal(8, 1, seed=1), normal(8, 1, seed=2)]
    model = bc.BayesianModel(net, [bc.likelihoods.Gaussian(1.0) for _ in y], 8)
    terms = [
        -stats.norm.logpdf(target, mean).mean() for target, mean in zip(y, net(x), strict=True)
    ]
    logs = frozen_fit(model, x, y, compile={"loss_weights": {"age": 3.0, "price": 0.0}})
    assert_same(logs["nll"], 3 * terms[1])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_same(loaded.evaluate(x, y, verbose=0, return_dict=True), logs)
    with pytest.raises(ValueError, match="`loss_weights` must"):
        model.compile(loss_weights=[1.0, -1.0])


def stock():
    layers = [L.Conv2D(2, 3), L.LayerNormalization(), L.Flatten(), L.Dense(3)]
    return keras.Sequential([keras.Input((6, 6, 2)), *layers])


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: cnn(normalize=True, prior="empirical_bayes"),
        lambda: bc.BayesianModel(cnn(), "gaussian"),
        lambda: bc.BayesianModel(cnn()).draw(2).network,
        lambda: bc.convert(keras.Sequential([keras.Input((6, 6, 2)), stock(), L.Dense(3)]), last=1),
        lambda: bc.convert(stock(), include="all"),
    ],
)
def test_tensorflows_checkpoints_and_saved_models_hold_every_weight(make, tmp_path):
    first, second = make(), make()
    first.set_weights([w + 0.01 for w in first.get_weights()])
    path = tf.train.Checkpoint(model=first).save(tmp_path / "checkpoint")
    tf.train.Checkpoint(model=second).restore(path).assert_consumed()
    assert_same(second.get_weights(), first.get_weights(), 0)
    tf.saved_model.save(first, tmp_path / "saved")
    x = tf.constant(images(3)[0])
    serve = tf.function(lambda x: first(x)).get_concrete_function(x)
    tf.saved_model.save(first, tmp_path / "signed", signatures=serve)
    served = tf.saved_model.load(tmp_path / "signed")
    (found,) = served.signatures["serving_default"](x).values()
    # Both go on from the same state of the noise.
    assert_same(found, first(x))


def test_members_must_not_share_statistics():
    def model(*layers):
        return compiled(
            keras.Sequential([keras.Input((2,)), *layers, B.Dense(3, members=2)]), dataset_size=6
        )

    x, y = normal(6, 2), np.arange(6) % 3
    with pytest.raises(ValueError, match="`members` must be 2 in 'norm' too"):
        model(B.Dense(4, members=2), B.BatchNormalization(name="norm")).fit(x, y, verbose=0)
    assert np.isfinite(model(B.Dense(4), B.BatchNormalization()).train_on_batch(x, y)).all()


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["on_epoch_begin", "on_train_batch_begin", "on_train_batch_end"])
@pytest.mark.parametrize("wrapped", [True, False])
def test_an_interrupted_warm_up_leaves_the_whole_kl(wrapped, hook):
    net, (x, y) = cnn(**SHARP), images()
    bc.set_dataset_size(net, 24)
    model, calls = bc.BayesianModel(net) if wrapped else net, []
    model.compile(keras.optimizers.SGD(0.0), None if wrapped else "sparse_categorical_crossentropy")
    whole = model.fit(x, y, verbose=0).history["loss"]

    def interrupt(*_, **__):
        calls.append(hook)
        if len(calls) == 2:
            raise KeyboardInterrupt

    callbacks = [
        bc.callbacks.KLWarmup(steps=100),
        keras.callbacks.LambdaCallback(**{hook: interrupt}),
    ]
    with pytest.raises(KeyboardInterrupt):
        model.fit(x, y, epochs=3, callbacks=callbacks, verbose=0)
    assert_same(model.fit(x, y, verbose=0).history["loss"], whole)


@pytest.mark.slow
@pytest.mark.parametrize("wrapped", [True, False])
def test_only_means_decay_and_the_users_exclusions_stay(wrapped):
    def trained(decay):
        keras.utils.set_random_seed(0)
        net = cnn(posterior="low_rank", prior="empirical_bayes", bias_initializer="ones")
        bc.set_dataset_size(net, 24, elements_per_example=3)
        model = bc.BayesianModel(net, bc.likelihoods.Gaussian(1.0)) if wrapped else net
        model.set_weights([w + 0.1 for w in model.get_weights()])
        optimizer = keras.optimizers.AdamW(0.01, decay)
        optimizer.exclude_from_weight_decay([net.layers[0].weights[0]], ["bias"])
        model.compile(optimizer, None if wrapped else "mse")
        model.fit(images()[0], normal(24, 3), shuffle=False, verbose=0)
        return model.weights

    pairs = zip(trained(0.0), trained(10.0), strict=True)
    moved = [a for a, b in pairs if not np.allclose(a, b, atol=1e-6)]
    assert [(a.name, a.ndim) for a in moved] == [("kernel_mean", 2)]


def test_the_kl_stays_while_only_the_scales_train():
    net = cnn()
    bc.set_dataset_size(net, 10)
    assert_same(sum(net.losses), whole := bc.kl_divergence(net) / 10)
    for variable in net.weights:
        variable.trainable = not variable.name.endswith("mean")
    assert_same(sum(net.losses), whole)


@pytest.mark.slow
def test_callbacks_know_to_minimise_the_nll(tmp_path):
    model, (x, y) = compiled(cnn(), rate=0.05), images()
    callbacks = [
        keras.callbacks.EarlyStopping("val_nll", patience=9),
        keras.callbacks.ModelCheckpoint(tmp_path / "m.keras", "val_nll", save_best_only=True),
        keras.callbacks.ReduceLROnPlateau("val_nll"),
    ]
    history = model.fit(
        x, y, epochs=3, validation_data=(x, y), callbacks=callbacks, verbose=0
    ).history
    assert history["val_nll"][0] > history["val_nll"][-1]
    assert [each.best for each in callbacks] == [min(history["val_nll"])] * 3


def test_class_weights_are_traced_once():
    model, (x, y), traces = bc.BayesianModel(cnn(**POINT), dataset_size=24), images(), []
    model.compile(keras.optimizers.SGD(0.0))
    step = model.train_step
    model.train_step = lambda batch: traces.append(batch) or step(batch)
    plain = model.train_on_batch(x, y, return_dict=True)["nll"]
    model.train_on_batch(x, y, class_weight={0: 1.5})
    traces.clear()
    for factor in (2.0, 3.0, None, 0.5):
        weights = factor and dict.fromkeys(range(3), factor)
        model.reset_metrics()
        logs = model.train_on_batch(x, y, class_weight=weights, return_dict=True)
        assert_same(logs["nll"], plain * (factor or 1))
    assert not traces


HIDDEN_LINKS = {
    "in time": lambda x: L.TimeDistributed(B.Dense(3, "softmax"))(x),
    "averaged": lambda x: L.GlobalAveragePooling1D()(B.Dense(3, "softmax")(x)),
    "last step": lambda x: B.Dense(3, "softmax")(x)[:, -1],
    "joined": lambda x: L.Concatenate()([B.Dense(1, "sigmoid")(x) for _ in range(3)]),
    "stretched": lambda x: L.UpSampling1D()(B.Dense(3, "softmax")(x)),
}


@pytest.mark.parametrize("steps", [4, None])
@pytest.mark.parametrize("head", HIDDEN_LINKS)
def test_a_link_is_refused_behind_other_layers(head, steps):
    inputs = keras.Input((steps, 2))
    model = bc.BayesianModel(keras.Model(inputs, HIDDEN_LINKS[head](inputs)), dataset_size=2)
    with pytest.raises(ValueError, match="must end in logits"):
        model.predict(normal(2, 4, 2))
    with pytest.raises(ValueError, match="must end in logits"):
        tf.function(model).get_concrete_function(tf.TensorSpec([None, steps, 2]))


def channels_first(*tail, classes=3):
    head = B.Conv1D(classes, 1, data_format="channels_first", **POINT)
    return keras.Sequential([keras.Input((2, 3)), head, *tail])


@pytest.mark.slow
@pytest.mark.parametrize("one_hot", [False, True])
def test_metrics_find_channels_that_come_first(one_hot):
    net, x = channels_first(), normal(8, 2, 3)
    y = np.argmax(net(x), 1)
    y = np.moveaxis(np.eye(3)[y], -1, 1) if one_hot else y
    model = bc.BayesianModel(net, bc.likelihoods.Categorical(axis=1))

    def first_class(y, probs):
        return probs[:, 0]

    kind = (
        keras.metrics.CategoricalCrossentropy
        if one_hot
        else keras.metrics.SparseCategoricalCrossentropy
    )
    metrics = ["accuracy", first_class, kind(name="untold"), *[kind(name="told", axis=1)] * one_hot]
    logs = frozen_fit(model, x, y, compile={"metrics": metrics})
    assert logs["accuracy"] == 1
    assert_same(logs["first_class"], model.predict(x)[:, 0].mean())
    assert_same([logs.get("told", logs["untold"]), logs["untold"]], [logs["nll"] / 3] * 2)


def test_channels_that_come_first_are_not_taken_for_the_last():
    x = normal(8, 2, 3)
    for net in (channels_first(), channels_first(L.BatchNormalization(axis=1), L.ReLU())):
        with pytest.raises(ValueError, match=r"Categorical\(axis=1\)"):
            bc.BayesianModel(net).predict(x)
    turned = channels_first(L.Permute((2, 1)))
    assert_same(bc.BayesianModel(turned).predict(x), tf.nn.softmax(turned(x)))


def test_metrics_count_what_is_observed_of_each_row():
    net, x, y = cnn(classes=2, **POINT), images()[0], normal(24, 2)
    y[::2, 0] = y[1::2, 1] = np.nan
    model, errors = bc.BayesianModel(net, bc.likelihoods.Gaussian(ignore_label=np.nan)), net(x) - y
    metrics = {"metrics": ["mae", "root_mean_squared_error"], "weighted_metrics": ["mse"]}
    logs = frozen_fit(model, x, y, compile=metrics)
    squares = np.nanmean(errors**2)
    assert_same(
        [logs[name] for name in ("mae", "mse", "root_mean_squared_error")],
        [np.nanmean(np.abs(errors)), squares, squares**0.5],
    )
    with pytest.warns(UserWarning, match="leaves out each position"):
        frozen_fit(model, x, y, compile={"metrics": [keras.metrics.CosineSimilarity()]})


def test_negative_weights_are_refused_everywhere():
    model, (x, y), weights = compiled(cnn(), dataset_size=24), images(), np.linspace(-1, 1, 24)
    before, stream = model.get_weights(), tf.data.Dataset.from_tensors((x, y, weights))
    for call in (
        lambda: model.fit(x, y, sample_weight=weights, verbose=0),
        lambda: model.fit(stream, shuffle=False, verbose=0),
        lambda: model.train_on_batch(x, y, weights),
        lambda: model.evaluate(x, y, sample_weight=weights, verbose=0),
        lambda: model.draw(2).calibrate(x, y, sample_weight=weights),
    ):
        with pytest.raises(ValueError, match="`sample_weight` must be finite and at least 0"):
            call()
    assert_same(model.get_weights(), before, 0)


@pytest.mark.parametrize("count", [1e3, 1e6, *slow(1e7)])
def test_large_counts(count):
    start = keras.initializers.Constant(np.log(count))
    net = keras.Sequential([keras.Input((1,)), B.Dense(1, bias_initializer=start, **POINT)])
    model, x, y = bc.BayesianModel(net, "poisson"), np.zeros((4, 1)), np.full(4, count)
    expected = -stats.poisson.logpmf(count, count)
    assert_same(frozen_fit(model, x, y)["nll"], expected, 1e-4)
    assert_same(bc.metrics.nll(model.predict_distribution(x), y), expected, 1e-4)


@pytest.mark.slow
def test_scikit_learn_cross_validates():
    def make(X, y):
        return compiled(keras.Sequential([keras.Input((2,)), B.Dense(y.shape[1])]), rate=0.2)

    x = normal(60, 2)
    classifier = keras.wrappers.SKLearnClassifier(make)
    scores = cross_val_score(classifier, x, x[:, 0] > 0, cv=2, params={"epochs": 10, "verbose": 0})
    assert scores.min() > 0.8


def test_the_summary_names_the_bayesian_layers():
    layers = [L.Dense(4, name="plain"), B.Dense(3, name="drawn")]
    lines = []
    model = bc.BayesianModel(keras.Sequential([keras.Input((2,)), *layers]))
    model.summary(print_fn=lambda text, **_: lines.append(text))
    layers, random = "\n".join(lines).split("Random weight")
    assert ("plain" in layers, "drawn" in layers, "unbuilt" in layers) == (True, True, False)
    assert ("plain" in random, "drawn" in random) == (False, True)


def test_the_helpers_take_tfps_arguments():
    assert bc.ops.prepare_tuple_argument(2, 2, "strides", validate_args=True) == (2, 2)
    assert bc.ops.prepare_strides(2, 4, validate_args=True) == (1, 2, 2, 1)
    given = (3, 2, 1, "same", 1)
    found = bc.ops.prepare_conv_args(*given, is_transpose=True, validate_args=True)
    assert found == bc.ops.prepare_conv_args(*given)
    convolve = bc.ops.make_convolution_fn(1, validate_args=True)
    assert_same(convolve(np.ones((1, 3, 1)), np.ones((3, 1, 1))), np.full((1, 1, 1), 3))
