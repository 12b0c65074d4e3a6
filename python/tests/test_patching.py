import ast
import importlib.util
import pathlib
import types

import graphlib
import pytest
from paceline import _adapters
from paceline._hook.patching import around


def test_a_wrapper_passes_on_arguments_that_it_does_not_know():
    library = types.SimpleNamespace(save=lambda *given, **named: (given, named))
    around(library, "save", lambda original, *given, **named: original(*given, **named))
    assert library.save(1, 2, novel=3) == ((1, 2), {"novel": 3})


@pytest.mark.parametrize("has_called", [False, True])
def test_a_callback_that_fails_changes_nothing_for_the_program(has_called):
    calls, errors = [], []
    library = types.SimpleNamespace(save=lambda it: calls.append(it) or "saved")

    def callback(original, it):
        if has_called:
            original(it)
        raise KeyError("ours")

    around(library, "save", callback, errors.append)
    assert (library.save(1), calls, len(errors)) == ("saved", [1], 1)


def test_the_librarys_own_error_reaches_the_program():
    library, errors = types.SimpleNamespace(save=lambda: 1 / 0), []
    around(library, "save", lambda original: original(), errors.append)
    with pytest.raises(ZeroDivisionError):
        library.save()
    assert not errors


def test_a_modules_patches_go_in_together_or_not_at_all(agent):
    def save():
        pass

    def patch(patches, process, module):
        patches.after(module, "save", print)
        patches.after(module, "renamed_since", print)

    module = types.SimpleNamespace(__name__="library", save=save)
    _adapters.apply(patch, types.SimpleNamespace(agent=agent), module)
    assert module.save is save and "renamed_since" in agent.given_up[0]


def test_the_package_has_no_import_circle():
    top, graph = pathlib.Path(_adapters.__file__).parents[2], {}
    files = {
        ".".join(it.relative_to(top).with_suffix("").parts): it
        for it in top.glob("paceline/**/*.py")
    }
    for name, path in files.items():
        imported = graph.setdefault(name.removesuffix(".__init__"), set())
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                relative = "." * node.level + (node.module or "")
                base = importlib.util.resolve_name(relative, name.rpartition(".")[0])
                for it in (f"{base}.{it.name}" for it in node.names):
                    imported.add(it if {it, f"{it}.__init__"} & files.keys() else base)
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(files) > 30
