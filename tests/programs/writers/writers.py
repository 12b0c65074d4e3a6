"""Real writers. Every value that one saves is the step, so a torn or a mixed checkpoint shows.

`load` gives the steps that it finds in the newest checkpoint, and trusts it as scripts do.
"""

import glob
import json
import os
import pickle
import shutil

import numpy as np

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def steps_in(*arrays):
    return {int(it) for array in arrays for it in np.unique(array)}


class Writer:
    def __init__(self, traits):
        self.traits = traits
        self.size = 100_000 if "large" in traits else 3000
        self.top = "out/run" if "nested" in traits else "out"

    def values(self, step):
        return np.full(self.size, step, np.float32)

    def train(self, script):
        first = script.resume(self.load)
        for step in range(first + 10, script.last + 1, 10):
            script.work(step - 2)
            script.work(step)
            script.before_save(step)
            self.save(step)
            script.has_saved(step)
            self.rotate(step)
            script.after_save(step)

    def rotate(self, step):
        pass


class Files(Writer):
    """Under one name, or with the step in each file's name, or in a folder's."""

    def stem(self, step):
        if "folders" in self.traits:
            return f"{self.top}/step-{step}/"
        return f"{self.top}/step-{step}." if "numbered" in self.traits else f"{self.top}/"

    def own(self, step):
        return self.stem(step) + (f"rank{RANK}." if RANKS > 1 else "")

    def save(self, step):
        os.makedirs(os.path.dirname(self.stem(step)), exist_ok=True)
        self.write(self.own(step), step)

    def load(self):
        names = [os.path.basename(it) for it in glob.glob(f"{self.top}/step-*")]
        newest = max((int(it[5:].split(".")[0]) for it in names), default=0)
        is_there = names or any(os.path.exists(self.own(0) + it) for it in self.names)
        return self.read(self.own(newest)) if is_there else {0}

    def rotate(self, step):
        old = f"{self.top}/step-{step - 10}"
        if "rotates" in self.traits and "folders" in self.traits:
            shutil.rmtree(old, ignore_errors=True)
        for path in glob.glob(f"{old}.*") if "rotates" in self.traits else []:
            os.remove(path)


def write_state(path, step):
    with open(path, "w") as file:
        json.dump({"step": step}, file)


def read_state(path):
    with open(path) as file:
        return {json.load(file)["step"]}


class Pickle(Files):
    names = ["state.pkl"]

    def write(self, stem, step):
        with open(stem + "state.pkl", "wb") as file:
            for _ in range(3):
                pickle.dump(self.values(step), file)
                file.flush()

    def read(self, stem):
        with open(stem + "state.pkl", "rb") as file:
            return steps_in(*(pickle.load(file) for _ in range(3)))


class Json(Files):
    names = ["weights.json"]

    def write(self, stem, step):
        with open(stem + "weights.json", "w") as file:
            json.dump([f"{step:05}"] * self.size, file)

    def read(self, stem):
        with open(stem + "weights.json") as file:
            return {int(it) for it in json.load(file)}


class Dgl(Files):
    names = ["embeddings.dgl", "state.json"]

    def write(self, stem, step):
        import dgl
        import torch

        dgl.data.utils.save_tensors(stem + self.names[0], {"w": torch.tensor(self.values(step))})
        write_state(stem + "state.json", step)

    def read(self, stem):
        import dgl

        rows = dgl.data.utils.load_tensors(stem + self.names[0])["w"]
        return steps_in(rows) | read_state(stem + "state.json")


class Savez(Files):
    names = ["model.npz", "moments.npz", "state.json"]

    def write(self, stem, step):
        for name in self.names[:2]:
            np.savez(stem + name, w=self.values(step))
        write_state(stem + "state.json", step)

    def read(self, stem):
        arrays = (np.load(stem + it)["w"] for it in self.names[:2])
        return steps_in(*arrays) | read_state(stem + "state.json")


class Safetensors(Files):
    names = ["model.safetensors", "average.safetensors"]

    def write(self, stem, step):
        from safetensors.numpy import save_file

        for name in self.names:
            save_file({"w": self.values(step)}, stem + name)

    def read(self, stem):
        from safetensors.numpy import load_file

        return steps_in(*(load_file(stem + it)["w"] for it in self.names))


class Beside(Files):
    """The hook sees one file of the two."""

    names = ["model.pt", "state.json"]

    def write(self, stem, step):
        import torch

        torch.save(torch.from_numpy(self.values(step)), stem + "model.pt")
        write_state(stem + "state.json", step)

    def read(self, stem):
        import torch

        return steps_in(torch.load(stem + "model.pt").numpy()) | read_state(stem + "state.json")


class Opened(Files):
    names = ["state.pt"]

    def write(self, stem, step):
        import torch

        with open(stem + "state.pt", "wb") as file:
            torch.save([torch.from_numpy(self.values(step)) for _ in range(3)], file)

    def read(self, stem):
        import torch

        return steps_in(*(it.numpy() for it in torch.load(stem + "state.pt")))


class Accelerate(Files):
    names = ["model.safetensors"]

    def __init__(self, traits):
        import accelerate
        import torch

        super().__init__(traits)
        accelerate.utils.set_seed(0)
        self.accelerator, self.model = accelerate.Accelerator(cpu=True), torch.nn.Linear(1, 1)
        self.model.register_buffer("w", torch.zeros(self.size))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0)
        self.accelerator.prepare(self.model, self.optimizer)

    def write(self, stem, step):
        self.model.w.fill_(step)
        self.optimizer.param_groups[0]["lr"] = step
        self.accelerator.save_state(stem)

    def read(self, stem):
        self.accelerator.load_state(stem)
        return steps_in(self.model.w.numpy(), self.optimizer.param_groups[0]["lr"])


class Tensorflow(Writer):
    def __init__(self, traits):
        import tensorflow as tf

        super().__init__(traits)
        self.state = tf.train.Checkpoint(w=tf.Variable(self.values(0)), step=tf.Variable(0))
        kept = 1 if "rotates" in traits else None
        self.manager = tf.train.CheckpointManager(self.state, self.top, max_to_keep=kept)

    def save(self, step):
        self.state.w.assign(self.values(step))
        self.state.step.assign(step)
        self.manager.save(checkpoint_number=step if "numbered" in self.traits else None)

    def load(self):
        self.manager.restore_or_initialize()
        return steps_in(self.state.w.numpy(), self.state.step.numpy())


class Keras(Writer):
    """An epoch is ten steps."""

    def train(self, script):
        import keras

        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
        weight = model.add_weight([self.size], "zeros", trainable=False)
        model.compile("sgd", "mse", run_eagerly=True)

        class Backup(keras.callbacks.BackupAndRestore):
            def on_train_begin(self, logs=None):
                script.attempt(super().on_train_begin)

        def begin_epoch(epoch, _):
            if script.first is None:
                script.resume(lambda: steps_in(weight.numpy(), epoch * 10))

        def before(epoch, _):
            script.work(epoch * 10 + 10)
            weight.assign(self.values(epoch * 10 + 10))
            script.before_save(epoch * 10 + 10)

        def after(epoch, _):
            script.has_saved(epoch * 10 + 10)
            script.after_save(epoch * 10 + 10)

        callbacks = [
            keras.callbacks.LambdaCallback(on_epoch_begin=begin_epoch, on_epoch_end=before),
            Backup(self.top, **({"double_checkpoint": True} if "double" in self.traits else {})),
            keras.callbacks.LambdaCallback(on_epoch_end=after),
        ]
        data = np.ones([1, 1])
        model.fit(data, data, epochs=script.last // 10, callbacks=callbacks, verbose=0)


class Orbax(Writer):
    def __init__(self, traits):
        import jax

        super().__init__(traits)
        address = "{MASTER_ADDR}:{MASTER_PORT}".format(**os.environ)
        jax.distributed.initialize(address, RANKS, RANK, cluster_detection_method="deactivate")
        import orbax.checkpoint as ocp

        mesh = jax.sharding.Mesh(jax.devices(), ["x"])
        sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
        self.state = lambda step: {
            "w": jax.make_array_from_process_local_data(sharding, self.values(step))
        }
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1 if "rotates" in traits else None,
            enable_async_checkpointing=True,
            cleanup_tmp_directories=True,
        )
        self.args = ocp.args
        self.manager = ocp.CheckpointManager(os.path.abspath(self.top), options=options)

    def save(self, step):
        assert self.manager.save(step, args=self.args.StandardSave(self.state(step)))
        self.manager.wait_until_finished()

    def load(self):
        step = self.manager.latest_step()
        if step is None:
            return {0}
        state = self.manager.restore(step, args=self.args.StandardRestore(self.state(0)))
        return steps_in(step, *(it.data for it in state["w"].addressable_shards))
