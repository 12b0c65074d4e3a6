"""What a `fit` needs to go on: its variables, its callbacks' state and the random generators."""

import pickle
import random
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict, Iterator, List

# Their state is about their files, or about the screen.
_WRITERS = {"ProgbarLogger", "TensorBoard", "CSVLogger", "BackupAndRestore"}


def optimizers(model: "Any") -> "List[Any]":
    """A GAN has several."""
    kind = sys.modules["keras"].optimizers.Optimizer
    found = (it for layer in model._flatten_layers() for it in vars(layer).values())
    return list({id(it): it for it in found if isinstance(it, kind)}.values())


def _each_replicas(variables: "List[Any]") -> "Iterator[Any]":
    """Under a strategy of TensorFlow's, each replica may have a value of its own."""
    for variable in variables:
        replicas = getattr(variable.value, "values", None)
        yield from replicas if isinstance(replicas, tuple) else [variable]


def _variables(model: "Any") -> "List[Any]":
    if hasattr(model, "jax_state_sync"):
        model.jax_state_sync()
    seeds = sys.modules["keras.src.random.seed_generator"].global_seed_generator()
    own = [it for optimizer in optimizers(model) for it in optimizer.variables]
    # Keras does not list a layer's tf.Variable.
    raw = getattr(sys.modules.get("tensorflow"), "Variable", ())
    found = (it for layer in model._flatten_layers() for it in vars(layer).values())
    unlisted = [it for it in found if isinstance(it, raw)]
    listed = [*model.variables, *model.metrics_variables, *own, seeds.state]
    return [*_each_replicas(listed), *unlisted]


def _is_data(value: object) -> bool:
    if isinstance(value, (dict, list, tuple, set)):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    is_array = type(value).__module__ == "numpy" and hasattr(value, "dtype")
    return value is None or is_array or isinstance(value, (int, float, str))


def _stateful(callbacks: "Any") -> "List[Any]":
    return [
        it
        for it in callbacks.callbacks
        if _WRITERS.isdisjoint(its.__name__ for its in type(it).__mro__)
    ]


def randomness() -> "Dict[str, Any]":
    states: Dict[str, Any] = {
        "python": random.getstate(),
        "numpy": sys.modules["numpy"].random.get_state(),
    }
    if sys.modules["keras"].backend.backend() == "torch":
        from .._state.randomness import capture

        states["torch"] = capture()
    return states


def set_randomness(states: "Dict[str, Any]") -> None:
    random.setstate(states["python"])
    sys.modules["numpy"].random.set_state(states["numpy"])
    if "torch" in states:
        from .._state.randomness import restore

        restore(states["torch"])


def attributes(callbacks: "Any") -> "List[Dict[str, bytes]]":
    """The data of each callback."""
    return [
        {name: _pickled(it) for name, it in vars(own).items() if _is_data(it) and name != "params"}
        for own in _stateful(callbacks)
    ]


def _pickled(value: object) -> bytes:
    return pickle.dumps(value, 4)


def capture(callbacks: "Any", at_first: "List[Dict[str, bytes]]") -> "Dict[str, Any]":
    """Of a callback it has what the training has changed, and so no clock's first reading."""
    model, to_numpy = callbacks.model, sys.modules["keras"].ops.convert_to_numpy
    # Those that run beside the training must be through with its last batch.
    getattr(callbacks, "_flush_futures", lambda: None)()
    changed = [
        (type(own).__name__, {name: it for name, it in now.items() if it != first.get(name)})
        for own, now, first in zip(_stateful(callbacks), attributes(callbacks), at_first)
    ]
    return {
        "variables": [to_numpy(it) for it in _variables(model)],
        "callbacks": changed,
        "stops": model.stop_training,
        "random": randomness(),
    }


def restore_weights(model: "Any", state: "Dict[str, Any]") -> None:
    """Those that exist before the first batch, as a callback may save or evaluate them."""
    for variable, value in zip(_each_replicas(model.variables), state["variables"]):
        if tuple(variable.shape) != value.shape:
            return
        variable.assign(value)


def _set_attribute(callback: object, name: str, value: "Any") -> None:
    present: Any = vars(callback).get(name)
    if isinstance(present, (dict, list, set)) and type(present) is type(value):
        # The script may hold it too.
        present.clear()
        (present.extend if isinstance(present, list) else present.update)(value)
    elif _is_data(present):
        # What was data then may be a file or a function by now.
        vars(callback)[name] = value


def restore(callbacks: "Any", state: "Dict[str, Any]") -> None:
    variables = _variables(callbacks.model)
    if [tuple(it.shape) for it in variables] != [it.shape for it in state["variables"]]:
        raise ValueError("its variables are not the model's")
    for variable, value in zip(variables, state["variables"]):
        variable.assign(value)
    for own, (kind, changed) in zip(_stateful(callbacks), state["callbacks"]):
        if type(own).__name__ != kind:
            continue
        if changed and getattr(own, "monitor_op", True) is None and hasattr(own, "_set_monitor_op"):
            # Keras does this at the first epoch's end, and it changes the sign of `min_delta`.
            own._set_monitor_op()
        for name, value in changed.items():
            _set_attribute(own, name, pickle.loads(value))
    callbacks.model.stop_training = state["stops"]
    set_randomness(state["random"])
