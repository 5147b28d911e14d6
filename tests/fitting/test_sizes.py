"""Examples of unequal sizes, and volumes that are trained on in patches."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from bayesconv.inference import framing
from tests.fitting.cases import fit
from tests.helpers import normal

L = keras.layers


def waves(n, seed=0, longest=60):
    """Slow and quick waves, far from zero."""
    random, y = np.random.default_rng(seed), np.arange(n) % 2
    times = [np.arange(random.integers(30, longest)) + random.uniform(0, 20) for _ in y]
    return [
        1000 + np.sin(t * (0.3 + 0.6 * c)) + 0.1 * random.normal(size=len(t))
        for t, c in zip(times, y, strict=True)
    ], y


def scans(n, seed=0, sizes=(14, 22), spot=4, has_one_unit=False):
    """A bright square in each, under a gain of 1 to 10,000."""
    random, x, y = np.random.default_rng(seed), [], []
    for _ in range(n):
        y.append(mask := np.zeros(random.integers(*sizes, 2), "uint8"))
        mask[*(slice(at := random.integers(size - spot), at + spot) for size in mask.shape)] = 1
        gain = 1 if has_one_unit else 10 ** random.uniform(0, 4)
        x.append((gain * (3 + 2 * mask + 0.3 * random.normal(size=mask.shape))).astype("float32"))
    return x, y


def mean(predictor, x, **options):
    return predictor.predict_distribution(x, **options).mean


@pytest.fixture(scope="module")
def of_waves():
    return fit(None, *waves(40), steps=30, members=2)


@pytest.fixture(scope="module")
def of_scans():
    return fit(None, *scans(30), steps=100, members=2, augment=None)


def test_signals_of_any_length_fit_and_predict(of_waves):
    for each in of_waves.parts.values():
        assert each.evaluate(*waves(40, seed=1, longest=70))["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("gains", "spots", "is_own"),
    [((1, 1), (0, 9), False), ((1, 1), (4, 5), False), ((1, 1.5), (4, 5), True)],
)
def test_scans_get_units_of_their_own_for_a_gain_and_not_for_what_they_show(gains, spots, is_own):
    random = np.random.default_rng(0)
    y = [np.pad(np.ones((n, n), int), (0, 16 - n)) for n in random.integers(*spots, 30)]
    x = [random.uniform(*gains) * (1 + 3 * mask + 0.5 * random.normal(size=(16, 16))) for mask in y]
    assert framing.chosen(x, y, framing.Needs(may_standardize=True)).standardizes == is_own


def test_padding_changes_no_answer(of_waves, tmp_path):
    x = waves(6, seed=1, longest=90)[0]
    expected = np.concatenate([mean(of_waves, a[None]) for a in x])
    of_waves.save(tmp_path / "draws.h5")
    padded = bc.datasets.stack([a[:, None] for a in x], size=200)[0]
    for given in (x, padded, padded[..., 0], tf.ragged.constant(x), [a.tolist() for a in x]):
        np.testing.assert_allclose(mean(of_waves, given), expected, atol=2e-3)
    np.testing.assert_allclose(
        mean(bc.Draws.load(tmp_path / "draws.h5"), x[:1]), expected[:1], atol=2e-3
    )


def test_a_padded_dataset_is_read_as_its_examples(of_waves):
    x, y = waves(40)
    specs = tf.TensorSpec([None], "float64"), tf.TensorSpec([], "int64")
    examples = tf.data.Dataset.from_generator(
        lambda: zip(x, y, strict=True), output_signature=specs
    )
    head = bc.inference.gaussian_process(None, examples.shuffle(40).padded_batch(4), seed=0)
    assert head.schema.frame == of_waves.schema.frame
    assert head.evaluate(examples.padded_batch(7)) == pytest.approx(head.evaluate(x, y), abs=1e-3)
    assert head.evaluate(*waves(40, seed=1))["accuracy"] > 0.9


def test_calibration_and_saliency_go_through_the_frame(of_waves, of_scans):
    assert of_scans.calibrate(*scans(10, seed=2)).evaluate(*scans(4, seed=1))["accuracy"] > 0.98
    (x, *_), _ = waves(1, seed=1)
    slopes = bc.saliency(of_waves.parts["networks"], np.pad(x, (0, 5))[None])[0]
    assert slopes[: len(x)].any()
    assert not slopes[len(x) :].any()


def test_channels_may_come_first():
    x, y = waves(30)
    head = bc.inference.gaussian_process(None, [np.stack([a, -a]) for a in x], y, seed=0)
    assert head.schema.frame.channels_first
    assert bc.metrics.accuracy(head.held_out, y) > 0.9
    with pytest.raises(
        ValueError, match="`x` must hold examples with 1 spatial axes and 2 channels"
    ):
        head.predict_distribution(np.ones((1, 3, 40)))


def test_images_are_brought_to_a_fixed_input():
    x, y = (
        [normal(6 + n % 9, 14 - n % 7, 3, seed=n) + 3 * (n % 2) for n in range(30)],
        np.arange(30) % 2,
    )
    net = keras.Sequential([keras.Input((8, 8, 3)), L.Flatten(), L.Dense(2)])
    assert fit(net, x, y, steps=30, members=2).evaluate(x, y)["accuracy"] == 1


def test_a_network_that_masks_gets_its_own_padding():
    x, y = [normal(3 + n % 9, 2, seed=n) + 2 * (n % 2) for n in range(40)], np.arange(40) % 2
    net = keras.Sequential(
        [keras.Input((None, 2)), L.Masking(-9), L.GlobalAveragePooling1D(), L.Dense(2)]
    )
    draws = fit(net, x, y, steps=100, members=2)
    assert draws.schema.frame is None
    assert draws.evaluate(x, y)["accuracy"] > 0.9
    assert bc.metrics.accuracy(draws.held_out, y) > 0.9


def test_raw_scans_give_masks_whose_padding_does_not_count(of_scans):
    x, y = scans(8, seed=1, sizes=(12, 30))
    p = of_scans.predict_distribution(x)
    alone = [of_scans.predict_distribution(a[None]) for a in x]
    for row, own, mask in zip(p.mean, alone, y, strict=True):
        np.testing.assert_allclose(row[: len(mask), : mask.shape[1]], own.mean[0], atol=1e-5)
    nlls = [-own.log_prob(mask[None]).ravel() for own, mask in zip(alone, y, strict=True)]
    assert bc.metrics.nll(p, y) == pytest.approx(np.concatenate(nlls).mean(), rel=1e-4)
    assert of_scans.evaluate(x, y)["nll"] == pytest.approx(bc.metrics.nll(p, y), rel=1e-4)
    assert np.mean(bc.metrics.dice(p, y)) > 0.9
    assert np.mean(bc.metrics.dice(of_scans.held_out, scans(30)[1])) > 0.9
    with pytest.raises(ValueError, match="`y` must hold masks of their examples' sizes"):
        bc.metrics.nll(p, y[::-1])


@pytest.mark.parametrize("suffix", ["", ".onnx", ".tflite"])
@pytest.mark.parametrize("has_masks", [False, True])
@pytest.mark.slow
def test_an_export_takes_any_size(suffix, has_masks, of_scans, of_waves, tmp_path):
    """The export checks itself against the predictor, here on a size that is not the frame's."""
    predictor = of_scans if has_masks else of_waves.parts["networks"]
    x = (scans(1, seed=2) if has_masks else waves(1, seed=2))[0][0][None].astype("float32")
    predictor.export(path := tmp_path / f"served{suffix}", check=x)
    if not suffix:
        loaded = tf.saved_model.load(path)
        np.testing.assert_allclose(loaded.serve(x)["mean"], mean(predictor, x), atol=1e-4)


def test_a_users_unet_and_augmentation_take_a_list():
    first = L.Conv2D(2, 3, padding="same")(image := keras.Input((None, None, 1)))
    both = L.Concatenate()([first, L.UpSampling2D(4)(L.MaxPooling2D(4)(first))])
    net, (x, y) = keras.Model(image, L.Conv2D(2, 1)(both)), scans(12)
    draws = fit(net, x, y, steps=100, members=2, augment=lambda x, y: (x[:, ::-1], y[:, ::-1]))
    assert draws.schema.frame.size == (24, 24)
    assert np.mean(bc.metrics.dice(draws.predict_distribution(x), y)) > 0.8


def test_tokens_need_a_mask_to_be_padded():
    layers = [L.Embedding(5, 2), L.GlobalAveragePooling1D(), L.Dense(2)]
    net = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
    with pytest.raises(ValueError, match="lacks `mask_zero=True`"):
        fit(net, [np.ones(n, int) for n in range(2, 14)], np.arange(12) % 2)


@pytest.mark.slow
def test_a_student_and_novelty_take_lists(of_waves):
    x, y = waves(30, seed=1)
    student = bc.inference.distill(of_waves.parts["networks"], x, steps=30, seed=0, verbose=False)
    assert student.evaluate(x, y)["accuracy"] > 0.9
    novelty = bc.Novelty(of_waves, waves(40)[0]).calibrate(x)
    odd = [1000 + 3 * normal(length) for length in (35, 50)]
    assert np.all(novelty.p_value(odd) < 0.05)


@pytest.mark.slow
def test_large_images_train_on_patches_that_find_a_rare_label(tmp_path):
    """One pixel in 2,500 has the label, so that few patches would hold it by chance."""
    x, y = scans(6, sizes=(140, 160), spot=3, has_one_unit=True)
    for index, image in enumerate(x):
        np.save(tmp_path / f"{index}.npy", image)
    mapped = [np.load(tmp_path / f"{index}.npy", mmap_mode="r") for index in range(6)]
    draws = fit(None, mapped, y, patch=16, steps=150, members=2, augment=None)
    assert draws.held_out.labels.shape[1:] == (16, 16)
    x, y = scans(2, seed=1, sizes=(100, 130), spot=3, has_one_unit=True)
    p = draws.predict_distribution(x)
    assert np.mean(bc.metrics.dice(p, y)) > 0.8
    whole = draws.predict_distribution(x, tile=256)
    np.testing.assert_allclose(p.mean, whole.mean, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: ([*x[1:], x[0][..., None]], y), "`x` must hold examples .* at index 11"),
        (lambda x, y: (x, y[1:]), "`y` must"),
        (
            lambda x, y: (x, [y[1], *y[1:]]),
            "`y` must hold masks of their examples' sizes.* index 0",
        ),
        (lambda x, y: ([x[0] * np.nan, *x[1:]], y), "`x` must be finite"),
    ],
)
def test_bad_lists(change, message):
    with pytest.raises(ValueError, match=message):
        fit(None, *change(*scans(12)))
