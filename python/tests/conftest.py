"""A hook with no agent: its messages go to a list, and its journal to a temporary folder."""

import json
import os
import types

import pytest
from paceline._hook import page
from paceline._hook.journal import Journal
from paceline._hook.saves import Saves
from paceline._hook.steps import Steps


@pytest.fixture
def agent(tmp_path):
    agent = types.SimpleNamespace(folder=str(tmp_path / "state"), news=[], given_up=[])
    agent.send = lambda kind, *_: agent.news.append(kind)
    agent.give_up = lambda feature, error: agent.given_up.append(str(error))
    return agent


@pytest.fixture
def saves(agent, tmp_path, monkeypatch):
    """Of a script that works in an empty folder."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    # A thread's save patches these, which must not outlast its test.
    for name in "listdir", "scandir":
        monkeypatch.setattr(os, name, getattr(os, name))
    monkeypatch.setenv("PACELINE_HOOK_SAVES", "1-0-#-0123456789ab 0  ")
    return Saves(Journal(agent, 0), Steps(page.private), 0, {})


@pytest.fixture
def journal(agent):
    def read():
        (name,) = os.listdir(f"{agent.folder}/journal")
        with open(f"{agent.folder}/journal/{name}") as file:
            return [json.loads(it) for it in file]

    return read
