"""What a `fit` needs to go on: its variables, its callbacks' state and the random generators."""

import hashlib
import random
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict, Iterator, List

# Their state is about their files, or about the screen.
_WRITERS = {"ProgbarLogger", "TensorBoard", "CSVLogger", "BackupAndRestore"}
_ROWS = 8


def describe(inputs: "Any") -> object:
    """Its shape, as a script may draw its data at random."""
    if isinstance(inputs, (dict, list, tuple)):
        parts = inputs.values() if isinstance(inputs, dict) else inputs
        return [describe(it) for it, _ in zip(parts, range(_ROWS))]
    is_array = type(inputs).__name__ == "ndarray"
    return inputs.shape if is_array else type(inputs).__name__


def signature(model: "Any", facts: object) -> str:
    """Of a training that has not begun, and may have no weights yet."""

    def settings(thing: "Any") -> object:
        # A subclass may have none to give.
        try:
            return _plain(thing.get_config())
        except Exception:
            return type(thing).__name__

    described = [[settings(it) for it in (model, *_optimizers(model))], facts]
    return hashlib.sha256(repr(described).encode()).hexdigest()[:12]


def _plain(value: object) -> object:
    """Without what differs from process to process: an address, or a lambda's code."""
    if isinstance(value, dict):
        return {
            key: _plain(it) for key, it in value.items() if key not in ("shared_object_id", "code")
        }
    if isinstance(value, (list, tuple)):
        return [_plain(it) for it in value]
    return value if isinstance(value, (str, int, float)) else None


def _optimizers(model: "Any") -> "List[Any]":
    """A GAN has several."""
    kind = sys.modules["keras"].optimizers.Optimizer
    found = (it for layer in model._flatten_layers() for it in vars(layer).values())
    return list({id(it): it for it in found if isinstance(it, kind)}.values())


def _variables(model: "Any") -> "Iterator[Any]":
    if hasattr(model, "jax_state_sync"):
        model.jax_state_sync()
    seeds = sys.modules["keras.src.random.seed_generator"].global_seed_generator()
    own = [it for optimizer in _optimizers(model) for it in optimizer.variables]
    for variable in [*model.variables, *model.metrics_variables, *own, seeds.state]:
        # Under a strategy of TensorFlow's, each replica may have a value of its own.
        replicas = getattr(variable.value, "values", None)
        yield from replicas if isinstance(replicas, tuple) else [variable]


def _is_data(value: object) -> bool:
    if isinstance(value, (dict, list, tuple)):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    is_array = type(value).__module__ == "numpy" and hasattr(value, "dtype")
    return value is None or is_array or isinstance(value, (int, float))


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


def capture(callbacks: "Any") -> "Dict[str, Any]":
    model, to_numpy = callbacks.model, sys.modules["keras"].ops.convert_to_numpy
    # Those that run beside the training must be through with its last batch.
    getattr(callbacks, "_flush_futures", lambda: None)()
    attributes = (
        {
            name: it
            for name, it in vars(own).items()
            if _is_data(it) and name not in ("params", "_model")
        }
        for own in _stateful(callbacks)
    )
    return {
        "variables": [to_numpy(it) for it in _variables(model)],
        "callbacks": [
            (type(own).__name__, its) for own, its in zip(_stateful(callbacks), attributes)
        ],
        "stops": model.stop_training,
        "random": randomness(),
    }


def restore(callbacks: "Any", state: "Dict[str, Any]") -> None:
    variables = list(_variables(callbacks.model))
    if [tuple(it.shape) for it in variables] != [it.shape for it in state["variables"]]:
        raise ValueError("its variables are not the model's")
    for variable, value in zip(variables, state["variables"]):
        variable.assign(value)
    for own, (kind, attributes) in zip(_stateful(callbacks), state["callbacks"]):
        if type(own).__name__ == kind:
            # What was `None` then may be a file or a function by now.
            vars(own).update(
                {name: it for name, it in attributes.items() if _is_data(vars(own).get(name))}
            )
    callbacks.model.stop_training = state["stops"]
    set_randomness(state["random"])
