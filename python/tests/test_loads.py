import types

from paceline._hook.loads import Loads


def test_a_rank_waits_for_the_verdict_whenever_the_agent_says_that_it_has_heard(saves):
    class Page(dict):
        """Each read finds the agent's next word."""

        def __getitem__(self, _):
            return words.pop(0) if len(words) > 1 else words[0]

    words = [0, -1, -1, 31]
    steps = types.SimpleNamespace(page=Page(), is_start_certain=False)
    Loads(steps).await_review(saves.journal, 0, 0, has_peers=False)
    assert steps.start == 30
