"""Trains a small classifier with Keras's `fit`, on any back end.

    paceline local --auto-resume -- python3 train.py --folder /tmp/out

Stop it with SIGTERM and run it again, and it goes on from the batch that it had reached.
"""

import argparse
import contextlib
import hashlib
import time

import keras
import numpy as np

FEATURES, CLASSES, ROWS = 20, 5, 2048


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small classifier with Keras.")
    parser.add_argument("--folder", required=True, help="for the checkpoints")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--pause", type=float, default=0, help="seconds to add to each step")
    parser.add_argument("--mirrored", action="store_true", help="use TensorFlow's MirroredStrategy")
    args = parser.parse_args()

    keras.utils.set_random_seed(0)
    labels = np.random.randint(CLASSES, size=ROWS)
    points = np.random.randn(CLASSES, FEATURES)[labels] + 1.5 * np.random.randn(ROWS, FEATURES)

    scope: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    if args.mirrored:
        import tensorflow as tf

        scope = tf.distribute.MirroredStrategy().scope()
    with scope:
        hidden = [keras.layers.Dense(64, "relu"), keras.layers.Dropout(0.1)]
        model = keras.Sequential([keras.Input([FEATURES]), *hidden, keras.layers.Dense(CLASSES)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile("adam", loss, metrics=["accuracy"])

    callbacks = [
        keras.callbacks.ModelCheckpoint(f"{args.folder}/last.weights.h5", save_weights_only=True),
        keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: time.sleep(args.pause)),
    ]
    history = model.fit(points, labels, epochs=args.epochs, callbacks=callbacks, verbose=2).history

    digest = hashlib.sha256(b"".join(it.tobytes() for it in model.get_weights())).hexdigest()[:16]
    print(f"done: rank 0 accuracy {history['accuracy'][-1]:.3f} weights {digest}")


if __name__ == "__main__":
    main()
