import os
import pathlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from paceline._hook import fence
from paceline._hook.file_saves import write_file, write_opened
from paceline._hook.folder_saves import begin_folder, open_in_folder, write_folder
from paceline._hook.protocol import News, Slot


def save(saves, path, text, meanwhile=lambda: None):
    def write(draft):
        with open(draft or path, "w") as file:
            file.write(text)
            file.flush()
            meanwhile()

    write_file(saves, path, write, follows_links=True)


def tree(top="."):
    return {str(it): it.read_text() for it in pathlib.Path(top).rglob("*") if it.is_file()}


def test_the_old_file_stays_until_the_new_one_is_whole(saves, journal):
    seen = []
    save(saves, "last.pt", "old")
    save(saves, "last.pt", "new", lambda: seen.append(tree()["last.pt"]))
    assert (seen, tree()) == (["old"], {"last.pt": "new"})
    assert journal()[0]["version"] == 1
    assert [it["is"] for it in journal()[1:]] == ["begins", "ends"] * 2


def test_saves_at_once_share_no_draft(saves):
    save(saves, "a.model", "model", lambda: save(saves, "a.optim", "optim"))
    assert tree() == {"a.model": "model", "a.optim": "optim"}


def test_threads_that_save_leave_one_journal_and_only_their_own_bytes(saves, journal, agent):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda it: save(saves, f"{it}.pt", str(it)), range(250)))
    assert tree() == {f"{it}.pt": str(it) for it in range(250)}
    assert (len(journal()), agent.given_up) == (501, [])


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_link_shares_the_new_content(saves, link):
    save(saves, "a.pt", "old")
    link("a.pt", "b.pt")
    save(saves, "b.pt", "new")
    assert tree() == {"a.pt": "new", "b.pt": "new"} and os.path.samefile("a.pt", "b.pt")


def test_a_caught_error_leaves_what_the_writer_left(saves, journal):
    save(saves, "last.pt", "old")
    with pytest.raises(ZeroDivisionError):
        save(saves, "last.pt", "torn", lambda: 1 / 0)
    assert tree() == {"last.pt": "torn"} and journal()[-1]["has_raised"]
    saves.rescue()
    assert sorted(tree().values()) == ["old", "torn"]


def test_a_frameworks_call_holds_what_it_replaces_until_it_returns(saves):
    os.mkdir("out")
    save(saves, "out/model", "old")
    during = write_folder(
        saves, begin_folder(saves, "out"), lambda: save(saves, "out/model", "new") or tree()
    )
    assert {"old", "new"} <= set(during.values()) and tree() == {"out/model": "new"}


@pytest.mark.parametrize(
    "writer, is_in_contact, is_overtaken",
    [("0", False, False), ("1", True, False), ("1", False, True)],
)
def test_only_a_successors_file_stops_a_rank_that_is_out_of_contact(
    saves, agent, monkeypatch, writer, is_in_contact, is_overtaken
):
    def rank_of(attempt):
        return fence.Fence(agent, saves.steps.page, f"1-{attempt}-0-0123456789ab")

    saves.fence, other = rank_of("0"), rank_of(writer)
    saves.fence.began_at -= 60
    saves.steps.page[Slot.IN_CONTACT_UNTIL] = time.monotonic() + (60 if is_in_contact else -1)
    pathlib.Path("last.pt").write_text("theirs")
    other.sign(os.path.realpath("last.pt"))
    monkeypatch.setattr(time, "sleep", lambda _: 1 / 0)
    if is_overtaken:
        with pytest.raises(ZeroDivisionError):
            save(saves, "last.pt", "ours")
    else:
        save(saves, "last.pt", "ours")
    assert (News.OVERTAKEN in agent.news) == is_overtaken
    assert tree() == {"last.pt": "theirs" if is_overtaken else "ours"}


def test_a_shard_that_a_framework_opens_is_held_once_and_never_copied(saves, journal):
    os.mkdir("out")
    save(saves, "out/shard", "old")
    call, path = begin_folder(saves, "out"), os.path.realpath("out/shard")
    open_in_folder(saves, path)
    write_folder(saves, call, lambda: write_opened(saves, path, lambda: None, was_loaded=True))
    assert not saves.opened and [it["is"] for it in journal()[1:]].count("holds") == 1
    assert all((it.get("date") or 0) >= 0 for it in journal())
