"""Datasets that are larger than the sample which `fit` keeps, or that never repeat themselves."""

import itertools
import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf

import bayesconv as bc
from bayesconv.inference.streaming import survey
from tests.fitting.cases import blobs, fit, mlp, table
from tests.helpers import normal

slices = tf.data.Dataset.from_tensor_slices


@pytest.fixture
def small_sample(monkeypatch):
    """Room for 100 rows of three floats and a label."""
    monkeypatch.setattr(survey, "SAMPLE_BYTES", 2000)


class Batches(keras.utils.PyDataset):
    """Shuffles after each pass. It can move its inputs at random, or fail after so many reads."""

    def __init__(self, x, y, size=20, noise=0.0, fails=None, **options):
        super().__init__(**options)
        self.x, self.y, self.size, self.noise, self.fails = x, y, size, noise, fails
        self.random, self.reads = np.random.default_rng(), 0
        self.on_epoch_end()

    def __len__(self):
        return -(-len(self.x) // self.size)

    def on_epoch_end(self):
        self.order = self.random.permutation(len(self.x))

    def __getitem__(self, index):
        self.reads += 1
        if self.reads == self.fails:
            raise OSError("cannot read b.jpg")
        rows = self.order[index * self.size : (index + 1) * self.size]
        moves = self.noise * self.random.normal(size=self.x[rows].shape)
        return self.x[rows] + moves.astype("float32"), self.y[rows]


def test_a_streamed_fit_equals_that_of_arrays_and_holds_out_every_example(small_sample):
    (x, y), new = table(1200), table(2000, seed=1)
    streamed = fit(mlp(), slices((x, y)).batch(50), likelihood="gaussian", steps=600, members=4)
    whole = fit(mlp(), x, y, "gaussian", steps=600, members=4)
    np.testing.assert_array_equal(streamed.held_out_targets, y)
    assert streamed.evaluate(*new)["rmse"] < 1.15 * whole.evaluate(*new)["rmse"]
    low, high = bc.calibration.ConformalIntervals(streamed.held_out, y)(
        streamed.predict_distribution(new[0])
    )
    assert np.mean((low[:, 0] <= new[1]) & (new[1] <= high[:, 0])) == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("kind", ["tf.data", "PyDataset", "endless"])
def test_an_example_keeps_its_fold_in_any_order(kind, monkeypatch):
    """The labels are random, so a member that had seen an example would give itself away."""
    monkeypatch.setattr(survey, "SAMPLE_BYTES", 10_000)
    x, y = normal(150, 40), np.random.default_rng(0).integers(3, size=150)
    stream = {
        "tf.data": slices((x, y)).shuffle(150).batch(16, drop_remainder=True),
        "PyDataset": Batches(x, y, workers=2),
        "endless": slices((x, y)).shuffle(150).repeat().batch(16),
    }[kind]
    draws = fit(mlp(40, 3, hidden=64), stream, steps=200, members=3)
    assert len(draws.held_out) > 130
    assert np.mean(np.argmax(draws(x), -1) == y) > 0.65
    assert bc.metrics.accuracy(draws.held_out, draws.held_out_targets) < 1 / 3 + 3 * 0.04


def test_the_members_share_each_batch_and_get_new_examples_on_each_pass():
    seen, stream = set(), Batches(*blobs(200), noise=0.1)

    def note(x, y):
        seen.update(x[:, 0].tolist())
        return x, y

    options = {"validation_data": blobs(60, seed=1), "members": 5, "batch_size": 20}
    draws = fit(mlp(3, 3), stream, steps=60, augment=note, **options)
    assert len(seen) > 0.9 * 60 * 20
    assert stream.reads < 60 + 3 * len(stream)
    assert bc.metrics.accuracy(draws.held_out, draws.held_out_targets) > 0.85


def mixup(x, y):
    share, y = tf.random.stateless_uniform([30, 1], [0, 0]), tf.one_hot(y, 3)
    return share * x + (1 - share) * x[::-1], share * y + (1 - share) * y[::-1]


def flipped(x, y):
    flips = tf.numpy_function(lambda: np.random.default_rng().random((30, 1)) < 0.5, [], bool)
    return tf.where(flips, x[:, ::-1], x), y


def is_any(x, y):
    """Hides a dataset's length."""
    return True


def rounded(x, y):
    return tf.round(x), y


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda b: b.map(flipped), {}, "`validation_data` must .* new examples on each pass"),
        (lambda b: b.map(mixup), {}, "`validation_data` must .* mixes labels"),
        (lambda b: b.repeat(), {}, "`x` must end, or come with a `budget` or `steps`"),
        (lambda b: b.repeat(), {"epochs": 2}, "`x` must end"),
        (lambda b: b.map(flipped).repeat(), {"steps": 10**4}, "not seen to repeat itself"),
        (lambda b: b, {"ordered": True}, "`validation_data` must .* does not fit the memory"),
        (lambda b: b.map(rounded), {}, "so few values"),
        (
            lambda b: b,
            {"validation_data": (blobs(600)[0].astype(float), blobs(600)[1])},
            "`validation_data` must hold other examples",
        ),
        (lambda b: b.take(0), {}, "`x` must hold at least one example"),
    ],
)
def test_a_stream_that_cannot_be_honest_is_refused(make, options, message, small_sample):
    with pytest.raises(ValueError, match=message):
        fit(mlp(3, 3), make(slices(blobs(600)).batch(30)), **options)


def test_an_endless_stream_of_new_examples_needs_validation_data():
    class Endless(Batches):
        num_batches = None

        def __getitem__(self, index):
            return super().__getitem__(index % len(self))

    with pytest.raises(ValueError, match=r"`validation_data` must .* new examples"):
        fit(mlp(3, 3), Endless(*blobs(100), noise=0.1), steps=50)


def test_a_generator_that_goes_round_with_random_flips_is_refused():
    def rounds():
        for x, y in itertools.repeat(blobs(30)):
            yield np.where(np.random.default_rng().random((30, 1)) < 0.5, x, -x), y

    specs = tf.TensorSpec([30, 3], "float32"), tf.TensorSpec([30], "int64")
    with pytest.raises(ValueError, match="not seen to repeat itself"):
        fit(mlp(3, 3), tf.data.Dataset.from_generator(rounds, output_signature=specs), steps=9)


def test_sorted_validation_data_is_read_whole_whatever_the_steps():
    x, y = blobs(6000, seed=1)
    held = slices((x[np.argsort(y)], np.sort(y))).batch(500).filter(is_any)
    draws = fit(mlp(3, 3), *blobs(), validation_data=held, steps=2, members=2)
    assert np.bincount(draws.held_out_targets).tolist() == [2000] * 3


def test_a_generator_that_ends_within_the_sample_is_trained_on_again_and_again():
    ending = (blobs(600, seed) for seed in range(2, 10))
    draws = fit(mlp(3, 3), ending, validation_data=blobs(60, 1), steps=100, members=2)
    assert draws.diagnostics["candidates"][0]["steps"] == 100


def test_mapped_masks_are_held_out_in_their_order(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "HELD_NUMBERS", 2 * 16 * 100)
    monkeypatch.setattr(survey, "SAMPLE_BYTES", 8000)
    np.save(tmp_path / "x.npy", normal(100, 16, 1))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    net = keras.Sequential([keras.Input((16, 1)), keras.layers.Dense(2)])
    draws = fit(net, x, y := (x[..., 0] > 0).astype("int64"), steps=2, members=2)
    np.testing.assert_array_equal(draws.held_out_targets, y)


def test_a_checkpoint_bears_a_random_augmentation_but_not_fewer_examples(tmp_path):
    def jittered(x, y):
        return x + np.random.default_rng().normal(0, 0.1, x.shape).astype("float32"), y

    options = {"augment": jittered, "checkpoint": tmp_path, "steps": 5, "members": 2}
    (x, y), net = blobs(), mlp(3, 3)
    first, again = (fit(net, Batches(x, y), **options) for _ in range(2))
    np.testing.assert_array_equal(first(x), again(x))
    with pytest.raises(ValueError, match="`checkpoint` must be a new folder"):
        fit(net, Batches(x[:40], y[:40]), **options)


def test_a_generator_is_read_once_beside_validation_data(small_sample):
    endless = (blobs(30, seed) for seed in itertools.count(2))
    draws = fit(mlp(3, 3), endless, validation_data=blobs(60, 1), steps=80, members=2)
    assert bc.metrics.accuracy(draws.held_out, draws.held_out_targets) > 0.85
    ending = (blobs(30, seed) for seed in range(2, 30))
    draws = fit(mlp(3, 3), ending, validation_data=blobs(60, 1), steps=10**4, members=2)
    assert draws.diagnostics["candidates"][0]["outcome"] == "reached the end of the stream"


def test_a_stream_in_the_order_of_its_text_labels_is_learned_whole(small_sample, monkeypatch):
    monkeypatch.setattr("bayesconv.fitting.feed._SORTED_BYTES", 20_000)
    x, y = blobs(3000)
    y[1] = 3
    names, order = np.array(["a", "b", "c", "rare"])[y], np.argsort(y)
    draws = fit(
        mlp(3, 4), slices((x[order], names[order])).batch(50), steps=60, batch_size=8, members=2
    )
    assert draws.likelihood.class_names == ["a", "b", "c", "rare"]
    assert draws.evaluate(x, names)["accuracy"] > 0.9


@pytest.mark.parametrize("has_validation", [False, True])
def test_the_head_learns_from_the_whole_stream(has_validation, small_sample):
    (x, y), held, new = table(1500), table(400, seed=2), table(500, seed=1)
    options = {"likelihood": "gaussian", "seed": 0}
    options["validation_data"] = slices(held).batch(64) if has_validation else None
    head = bc.inference.gaussian_process(None, slices((x, y)).batch(64), **options)
    few = bc.inference.gaussian_process(None, x[:100], y[:100], "gaussian", seed=0)
    assert head.evaluate(*new)["rmse"] < 0.85 * few.evaluate(*new)["rmse"]
    np.testing.assert_array_equal(head.held_out_targets, held[1] if has_validation else y)
    rmse = bc.metrics.rmse(head.held_out, head.held_out_targets)
    assert rmse == pytest.approx(head.evaluate(*new)["rmse"], rel=0.3)


def test_the_parts_of_a_mixture_hold_out_the_same_examples(small_sample):
    mixture = fit(None, slices(blobs(615)).shuffle(615).batch(32, drop_remainder=True), steps=50)
    assert set(mixture.parts) == {"head", "networks"}
    assert len(mixture.held_out) > 550
    for each in (mixture, *mixture.parts.values()):
        assert bc.metrics.accuracy(each.held_out, mixture.held_out_targets) > 0.9


@pytest.mark.slow
def test_the_held_out_of_masks_is_bounded(monkeypatch):
    monkeypatch.setattr(survey, "HELD_NUMBERS", 2 * 64 * 40)
    x = normal(200, 64, 1)
    draws = fit(None, slices((x, (x[..., 0] > 0).astype("uint8"))).batch(8), steps=60, members=2)
    assert len(draws.held_out) == 40
    assert bc.metrics.accuracy(draws.held_out, draws.held_out_targets) > 0.9


@pytest.mark.parametrize("noise", [0, 0.1])
def test_a_run_that_a_bad_file_has_ended_resumes(noise, small_sample, tmp_path):
    x, y = blobs(400)
    options = {"checkpoint": tmp_path, "steps": 150, "members": 2, "batch_size": 20, "seed": None}
    options["validation_data"] = blobs(60, seed=1) if noise else None
    with pytest.raises(OSError, match=r"b\.jpg"):
        fit(mlp(3, 3), Batches(x, y, noise=noise, fails=150), **options)
    draws = fit(mlp(3, 3), again := Batches(x, y, noise=noise), **options)
    assert draws.diagnostics["candidates"][0]["steps"] == 150
    assert again.reads < (150 if noise else 300), "Those are the reads of all the steps."
    assert draws.evaluate(x, y)["accuracy"] > 0.9
    if not noise:
        with pytest.raises(ValueError, match="`checkpoint` must be a new folder"):
            fit(mlp(3, 3), Batches(x, (y + 1) % 3), **options)


def write_folder(folder, count=12):
    for name, level in {"dark": 60, "light": 190}.items():
        (folder / name).mkdir()
        for index, image in enumerate(level + 20 * normal(count, 8, 8, 3, seed=level)):
            keras.utils.save_img(folder / name / f"{index}.png", image.clip(0, 255), scale=False)


def test_a_folder_gives_its_class_names_and_names_a_bad_file(tmp_path):
    write_folder(tmp_path)
    options = {"image_size": (8, 8), "class_names": ["light", "dark"], "verbose": False}
    images = keras.utils.image_dataset_from_directory(tmp_path, **options)
    predictor = fit(None, images, steps=2, members=2)
    p = predictor.predict_distribution(np.full((1, 8, 8, 3), 60.0) + 20 * normal(1, 8, 8, 3))
    assert predictor.schema.classes == ["light", "dark"]
    assert p.likelihood.classes[p.labels] == ["dark"]
    (tmp_path / "dark" / "3.png").write_bytes(b"no image")
    with pytest.raises(ValueError, match=r"`x` must be readable.*dark.3\.png"):
        fit(None, images)


@pytest.mark.parametrize("has_validation", [False, True])
def test_a_memory_map_is_never_copied(has_validation, tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "SAMPLE_BYTES", 2**22)
    monkeypatch.setattr("bayesconv.utils.standardization._NUMBERS", 2**16)
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "uint8", (12_000, 64, 64, 1))
    y = np.arange(len(x)) % 2
    x[:] = np.random.default_rng(0).integers(200, size=x.shape, dtype="uint8")
    x[y == 1] += 50
    layers = [
        keras.layers.Conv2D(2, 8, 8),
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.Dense(2),
    ]
    net, held = keras.Sequential([keras.Input((64, 64, 1)), *layers]), (np.array(x[:50]), y[:50])
    tracemalloc.start()
    draws = fit(
        net,
        x[50:],
        y[50:],
        validation_data=held if has_validation else None,
        steps=60,
        members=2,
        augment=None,
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes
    assert bc.metrics.accuracy(draws.held_out, y[:50] if has_validation else y[50:]) > 0.95
