"""Trains across machines. Start it on each worker, with `TF_CONFIG` set."""

import keras
import tensorflow as tf

import bayesconv as bc
from bayesconv import datasets

strategy = tf.distribute.MultiWorkerMirroredStrategy()
(x_train, y_train), (x_test, y_test) = datasets.digits()
batch_size = 32 * strategy.num_replicas_in_sync
batches = tf.data.Dataset.from_tensor_slices((x_train, y_train)).batch(
    batch_size, drop_remainder=True
)
batches = strategy.experimental_distribute_dataset(batches)

with strategy.scope():
    net = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            bc.layers.Conv2D(16, 3, activation="relu"),
            keras.layers.Flatten(),
            bc.layers.Dense(10),
        ]
    )
    optimizer = keras.optimizers.Adam(0.01)
    optimizer.build(net.trainable_weights)


def step(x, y):
    with tf.GradientTape() as tape:
        nll = tf.nn.sparse_softmax_cross_entropy_with_logits(y, net(x, training=True))
        # The replicas' gradients are summed, so each takes its share of both terms.
        loss = tf.nn.compute_average_loss(nll, global_batch_size=batch_size)
        loss += tf.nn.scale_regularization_loss(bc.kl_divergence(net) / len(x_train))
    optimizer.apply(tape.gradient(loss, net.trainable_weights), net.trainable_weights)
    return loss


@tf.function
def distributed_step(batch):
    return strategy.reduce("SUM", strategy.run(step, batch), axis=None)


for epoch in range(5):
    losses = [distributed_step(batch) for batch in batches]
    print(f"epoch {epoch}, loss {sum(losses) / len(losses):.4f}")

p = bc.BayesianModel(net).predict_distribution(x_test, seed=0)
print(f"accuracy {bc.metrics.accuracy(p, y_test):.4f}")
