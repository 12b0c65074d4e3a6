"""Calls of `fit` that a resume could get wrong. The file `stop` has a batch to be preempted at."""

import os
import signal
import sys
import time
from pathlib import Path

import keras
import numpy as np

keras.utils.set_random_seed(0)
points = np.random.RandomState(int(os.environ.get("DATA", "0"))).randn(64, 4)
model = keras.Sequential([keras.Input([4]), keras.layers.Dropout(0.1), keras.layers.Dense(1)])
model.compile("adam", "mse")
model.optimizer.build(model.trainable_variables)
batches, stop = 0, int(Path("stop").read_text())


def after_batch(*_, **__):
    global batches
    batches += 1
    if batches == stop:
        os.kill(os.getppid(), signal.SIGTERM)
    if 0 < stop <= batches:
        time.sleep(0.2)


def fit(*callbacks, **options):
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=after_batch), *callbacks]
    return model.fit(points, points.sum(1), 8, callbacks=callbacks, verbose=0, **options)


def rounds():
    """It resumes by itself, so its third call is another after a restart."""
    done = sorted(Path().glob("*.h5"))
    if done:
        model.load_weights(done[-1])
    for number in range(len(done), 6):
        fit(shuffle=False)
        model.save_weights(f"{number}.weights.h5")
    return int(model.optimizer.iterations.numpy())


def callbacks():
    class Recorder(keras.callbacks.Callback):
        def on_train_begin(self, logs):
            self.pid = os.getpid()

        def on_epoch_begin(self, epoch, logs):
            assert epoch == 0 or self.model.get_weights()[-1].any(), "the model is untrained"

        def on_epoch_end(self, epoch, logs):
            assert self.pid == os.getpid()
            self.losses.append(logs["loss"])

    recorder, early = Recorder(), keras.callbacks.EarlyStopping("loss", min_delta=9, patience=5)
    recorder.losses = losses = []
    fit(recorder, early, epochs=30)
    return len(losses), sum(losses)


def plain():
    return fit(epochs=6).history["loss"][-1], batches


print("result:", repr(globals()[sys.argv[1]]()).replace(" ", ""))
