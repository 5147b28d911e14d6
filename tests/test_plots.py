import keras
import numpy as np
import pytest
from matplotlib import pyplot

import bayesconv as bc
from bayesconv import metrics, plots
from tests.helpers import assert_same, normal
from tests.prediction.test_prediction import GAUSSIAN, predict


@pytest.fixture(autouse=True)
def closed():
    yield
    pyplot.close("all")


def test_classification_plots_show_the_metrics():
    p, y = predict("categorical", normal(4, 50, 3)), np.arange(50) % 3
    ax = pyplot.gca()
    assert plots.reliability_diagram(p, y, ax=ax) is ax
    assert_same(ax.lines[1].get_xydata().T, np.stack(metrics.reliability(p, y)[:2]))
    assert_same(plots.risk_coverage(p, y).lines[0].get_ydata(), metrics.risk_coverage(p, y)[1])
    bars = plots.uncertainty_histogram(p, p).patches
    assert_same(sum(bar.get_height() for bar in bars), 2.0)


def test_maps_of_images_and_volumes():
    volume, image = (
        predict("categorical", normal(4, 2, 3, 5, 6, 2)),
        predict(GAUSSIAN, normal(4, 2, 5, 6, 1)),
    )
    assert_same(plots.uncertainty_map(volume, 1).images[0].get_array(), volume.epistemic[1, 1])
    assert_same(
        plots.uncertainty_map(image, kind="total").images[0].get_array(), image.total[0, ..., 0]
    )
    signal = predict("categorical", normal(4, 2, 7, 3))
    assert_same(plots.uncertainty_map(signal).lines[0].get_ydata(), signal.epistemic[0])
    with pytest.raises(ValueError, match="per pixel"):
        plots.uncertainty_map(predict("categorical", normal(4, 2, 3)))


def test_regression_band():
    p = predict(GAUSSIAN, normal(4, 5, 1))
    ax = plots.regression_band(p, -np.arange(5), np.zeros(5))
    assert_same(ax.lines[0].get_ydata(), p.mean[::-1, 0])


def test_layers_go_by_their_keras_names():
    layers = [keras.layers.SeparableConv1D(2, 2, name="split"), keras.layers.Dense(2, name="head")]
    stock = keras.Sequential([keras.Input((4, 2)), *layers, keras.layers.GRU(2, name="memory")])
    labels = plots.signal_to_noise(bc.convert(stock, include="all")).get_yticklabels()
    ends = ["split/depthwise_kernel", "split/pointwise_kernel", "head"]
    ends += ["memory/gru_cell", "memory/gru_cell/recurrent_kernel"]
    assert len(labels) == len(ends)
    for end in ends:
        assert any(label.get_text().endswith(end) for label in labels), labels


def test_a_map_over_its_image():
    p, x = predict("categorical", normal(4, 2, 3, 5, 6, 2)), normal(2, 3, 5, 6, 3)
    for image in (x, x[1], x[1].mean(-1)):
        below, above = plots.uncertainty_map(p, 1, plane=2, image=image).images
        assert_same([below.get_array(), above.get_array()], [x[1, 2].mean(-1), p.epistemic[1, 2]])
    assert (above.cmap(0.0)[3], above.cmap(1.0)[3]) == (0, 1)
    with pytest.raises(ValueError, match=r"image.shape=\(5, 6\)"):
        plots.uncertainty_map(p, image=x[0, 0, ..., 0])
