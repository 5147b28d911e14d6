"""Compares the inference methods on one Fashion-MNIST network, LeNet-5 with ReLUs.

python -m benchmarks.methods
"""

import time

import keras

import bayesconv as bc
from benchmarks import fashion, networks, timing

EPOCHS, BATCH, DRAWS = 6, 128, 16


def lenet(k, x):
    x = k.pool(k.layer("Conv2D", 6, 5, activation="relu")(x))
    x = k.pool(k.layer("Conv2D", 16, 5, activation="relu")(x))
    return k.dense(k.dense(k.dense(k.flatten(x), 120, relu=True), 84, relu=True), 10)


def main():
    keras.utils.set_random_seed(0)
    data = fashion.test_split()
    stock = networks.KerasKit(keras).model(lenet, fashion.SHAPE)
    common = {"likelihood": "categorical", "draws": DRAWS, "seed": 0}

    def fit(model, epochs=EPOCHS, optimizer="adam", callbacks=None):
        wrapped = isinstance(model, bc.BayesianModel)
        loss = None if wrapped else keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(optimizer, loss)
        model.fit(data.x, data.y, BATCH, epochs, verbose=0, callbacks=callbacks)
        return model

    def variational(draws=DRAWS, **options):
        return fit(bc.BayesianModel(networks.bayesian(lenet, fashion.SHAPE, **options))).draw(
            draws, 0
        )

    def swag():
        copy, collector = bc.to_keras(bc.convert(stock)), bc.inference.SWAG(every=45)
        fit(copy, 2, keras.optimizers.SGD(0.01, momentum=0.9), [collector])
        return collector.draw(**common)

    def laplace(curvature, x=data.x):
        options = {"curvature": curvature, "dataset_size": len(data.x), "verbose": False}
        return bc.inference.laplace(stock, x, **options, **common)

    def sample(method):
        return method(stock, data.x, data.y, epochs=4, verbose=False, **common)

    # Those marked + start from the plain network, whose training time comes on top.
    methods = {
        "Plain network": lambda: bc.BayesianModel(bc.convert(fit(stock), posterior="point")).draw(),
        "Mean-field": variational,
        "Ensemble of 4": lambda: variational(4, posterior="point", members=4),
        "+ `convert`, 2 epochs": lambda: fit(bc.BayesianModel(bc.convert(stock)), 2).draw(DRAWS, 0),
        "+ Laplace, Kronecker": lambda: laplace("kronecker"),
        "+ Laplace, full": lambda: laplace("full"),
        "+ Laplace, diagonal": lambda: laplace("diagonal", data.x[:10_000]),
        "+ SWAG, 2 epochs": swag,
        "+ SGLD, 4 epochs": lambda: sample(bc.inference.sgld),
        "+ SGHMC, 4 epochs": lambda: sample(bc.inference.sghmc),
    }
    print(timing.machine())
    timing.print_header("Method", *fashion.SCORES, "training, s", "prediction, s")
    for name, method in methods.items():
        start = time.perf_counter()
        draws = method()
        trained = time.perf_counter() - start
        scores, predicted, _ = fashion.score(draws, data)
        timing.print_row(name, *fashion.cells(scores), round(trained), round(predicted, 1))


if __name__ == "__main__":
    main()
