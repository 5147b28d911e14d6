import numpy as np
import pytest
from matplotlib import pyplot

from bayesconv import metrics, plots
from tests.helpers import assert_same, cnn, normal
from tests.prediction.test_prediction import predict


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
        predict("gaussian", normal(4, 2, 5, 6, 1)),
    )
    assert_same(plots.uncertainty_map(volume, 1).images[0].get_array(), volume.epistemic[1, 1])
    assert_same(
        plots.uncertainty_map(image, kind="total").images[0].get_array(), image.total[0, ..., 0]
    )
    signal = predict("categorical", normal(4, 2, 7, 3))
    assert_same(plots.uncertainty_map(signal).lines[0].get_ydata(), signal.epistemic[0])
    with pytest.raises(ValueError, match="per pixel"):
        plots.uncertainty_map(predict("categorical", normal(4, 2, 3)))


def test_regression_band_and_signal_to_noise():
    p = predict("gaussian", normal(4, 5, 1))
    ax = plots.regression_band(p, -np.arange(5), np.zeros(5))
    assert_same(ax.lines[0].get_ydata(), p.mean[::-1, 0])
    labels = plots.signal_to_noise(cnn()).get_yticklabels()
    assert [label.get_text() for label in labels] == ["0/kernel", "2/kernel"]
