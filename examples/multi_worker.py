"""Trains and predicts across machines. Start it on each worker, with `TF_CONFIG` set."""

import keras
import tensorflow as tf

import bayesconv as bc

strategy = tf.distribute.MultiWorkerMirroredStrategy()
(x_train, y_train), (x_test, y_test) = bc.datasets.digits()

with strategy.scope():
    net = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            bc.layers.Conv2D(16, 3, activation="relu"),
            keras.layers.Flatten(),
            bc.layers.Dense(10),
        ]
    )
    model = bc.BayesianModel(net)
    model.compile(keras.optimizers.Adam(0.01))

model.fit(x_train, y_train, batch_size=32 * strategy.num_replicas_in_sync, epochs=5, verbose=2)

# One seed gives all workers the same draws. Each predicts its share, and gets the whole result.
draws = model.draw(seed=0)
print(f"accuracy {draws.evaluate(x_test, y_test, strategy=strategy)['accuracy']:.4f}")
if not strategy.cluster_resolver.task_id:
    draws.save("draws.h5")
