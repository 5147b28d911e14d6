"""What each of two workers runs: a fit that is killed, or the one that goes on from it."""

import os
from pathlib import Path

import numpy as np
import tensorflow as tf

from tests.fitting.cases import fit, mlp, table

strategy = tf.distribute.MultiWorkerMirroredStrategy()
index, (x, y), batches = strategy.cluster_resolver.task_id, table(300), []
is_first_call = not Path("run").exists()


def counted(x, y):
    batches.append(None)
    if is_first_call and index and Path("run/ensemble.h5").exists() and len(batches) > 300:
        print("killed", flush=True)
        os._exit(0)
    return x, y


options = {"steps": 300, "members": 3, "augment": counted, "checkpoint": "run"}
try:
    draws = fit(mlp(), x, y, "gaussian", strategy=strategy, **options)
except tf.errors.OpError:
    print("left alone", flush=True)
    os._exit(0)
np.save(f"mean_{index}.npy", draws.predict_distribution(x).mean)
stream = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(300).batch(20)
mixture = fit(
    None, stream, likelihood="gaussian", strategy=strategy, budget=40, seed=None, members=2
)
np.save(f"streamed_{index}.npy", mixture.predict_distribution(x).mean)
print(len(batches))
