"""Saves on a disk that refuses what a mounted bucket does."""

import errno
import os

import pytest
from paceline._hook import file_saves
from paceline._hook.file_saves import write_file
from test_saves import save, tree


def refusing(number):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    return refuse


@pytest.fixture
def guarded(saves, monkeypatch):
    """With --checkpoint-dir, and no hard links."""
    monkeypatch.setattr(os, "link", refusing(errno.ENOTSUP))
    saves.journal.root, saves.journal.folder = os.getcwd(), f"{os.getcwd()}/.paceline"
    return saves


def test_a_replaced_file_is_held_without_a_link(guarded):
    save(guarded, "last.pt", "old")
    save(guarded, "last.pt", "new")
    assert (tree()["last.pt"], [*tree(".paceline/kept").values()]) == ("new", ["old"])


def test_a_rename_that_fails_leaves_the_old_file_its_name(guarded):
    save(guarded, "last.pt", "old")
    save(guarded, "next", "new")
    with pytest.raises(OSError):
        guarded.rename(refusing(errno.EIO), *map(os.path.realpath, ["next", "last.pt"]))
    assert (tree()["last.pt"], tree()["next"]) == ("old", "new")


@pytest.mark.parametrize("utime", [lambda *_, **__: None, refusing(errno.EPERM)])
def test_a_writer_that_never_began_empties_nothing_where_dates_cannot_be_set(
    saves, monkeypatch, agent, utime
):
    monkeypatch.setattr(os, "utime", utime)
    save(saves, "last.pt", "old")
    with pytest.raises(ZeroDivisionError):
        write_file(saves, "last.pt", lambda _: 1 / 0, follows_links=True)
    assert (tree(), agent.given_up) == ({"last.pt": "old"}, [])


def test_two_saves_in_one_second_get_two_dates(saves):
    def write(draft):
        with open(draft, "w") as file:
            file.write("weights")
        os.utime(draft, (100, 100))

    dates = []
    for _ in range(3):
        write_file(saves, "last.pt", write, follows_links=True)
        dates.append(os.path.getmtime("last.pt"))
    assert dates == [100, 101, 100]


def test_where_nothing_can_be_renamed_only_the_first_save_is_written_twice(
    saves, monkeypatch, agent
):
    monkeypatch.setattr(file_saves, "rename", refusing(errno.ENOSYS))
    writes = []
    for text in "abc":
        save(saves, "last.pt", text, lambda text=text: writes.append(text))
    assert (tree(), writes, len(agent.given_up)) == ({"last.pt": "c"}, [*"aabc"], 1)
