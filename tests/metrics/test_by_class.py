import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import log_loss, roc_auc_score

import bayesconv as bc
from tests.helpers import normal


def test_a_rare_labels_miscalibration_shows():
    rng = np.random.default_rng(0)
    logits = rng.normal([0, 0, -3.8], 1, (20_000, 3))
    y, said = rng.random(logits.shape) < expit(logits), logits - [0, 0, np.log(3)]
    p = bc.Prediction.from_outputs(said[None], bc.likelihoods.Bernoulli(columns=["a", "b", "rare"]))
    report = bc.metrics.report(p, y, per_class=True)
    table = pd.DataFrame(report["per_class"]).T
    assert report["ece"] < 0.02
    assert (table.mean_probability / table.rate).tolist() == pytest.approx([1, 1, 0.35], abs=0.05)
    assert table["count"].tolist() == y.sum(0).tolist()
    assert table.auroc.tolist() == pytest.approx(roc_auc_score(y, said, average=None))
    assert table.nll["rare"] == pytest.approx(log_loss(y[:, 2], expit(said[:, 2])))
    assert table.ece["rare"] == pytest.approx((table.rate - table.mean_probability)["rare"], 0.05)


def test_classes_by_name_with_weights_and_one_that_is_absent():
    names, logits = np.array(["ant", "bee", "cow"]), normal(1, 50, 3)
    p = bc.Prediction.from_outputs(logits, bc.likelihoods.Categorical(classes=names))
    y, weights = names[np.arange(50) % 2], np.arange(50) % 3
    report = bc.metrics.report(p, y, mask=weights, per_class=True)
    ant, bee, cow = report["per_class"].values()
    probs = softmax(logits[0], 1)
    assert bee["auroc"] == pytest.approx(
        roc_auc_score(y == "bee", probs[:, 1], sample_weight=weights)
    )
    assert np.average(
        [ant["nll"], bee["nll"]], weights=[ant["count"], bee["count"]]
    ) == pytest.approx(report["nll"])
    assert cow["count"] == 0
    assert np.isnan([cow["auroc"], cow["nll"]]).all()


def test_the_plot_names_each_label_as_plain_text():
    names = ["$x^$", "_hidden"]
    p = bc.Prediction.from_outputs(normal(1, 80, 2), bc.likelihoods.Categorical(classes=names))
    ax = bc.plots.reliability_diagram(p, np.arange(80) % 2, per_class=True)
    ax.figure.canvas.draw()
    assert [text.get_text().split(":")[0] for text in ax.get_legend().get_texts()] == names
    assert len(ax.containers[0][0].get_xdata()) == 4


def test_expected_dice_is_the_mean_dice_of_labels_that_follow_the_probabilities():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(1, 4, 3000, 3)) * np.reshape([0.5, 1, 3, 10], (4, 1, 1))
    p = bc.Prediction.from_outputs(logits, "categorical")
    y = (logits[0] + rng.gumbel(size=logits.shape[1:])).argmax(-1)
    # Each Dice is of about 2,000 pixels, and so has a standard error near 0.01.
    assert bc.metrics.expected_dice(p) == pytest.approx(
        bc.metrics.dice(p, y, per_example=True), abs=0.03
    )


def test_expected_dice_of_empty_masks_absent_classes_and_padding():
    logits = np.tile([0.0, -7, -7], (1, 4, 5000, 1))
    logits[0, 1, :50, 1] = -0.5  # Empty, but in doubt.
    logits[0, 2:, :500, 1] = 7  # One class, and surely not the other.
    logits[0, 3, -500:, 2] = 0.1
    p, inside = bc.Prediction.from_outputs(logits, "categorical"), np.ones((4, 5000))
    inside[3, -500:] = 0
    assert bc.metrics.expected_dice(p, mask=inside) == pytest.approx(
        [1, 0.62, 0.99, 0.99], abs=0.01
    )
