from paceline._hook.agent import write_whole


def test_a_file_that_is_written_again_is_never_emptied_for_a_kill_to_find(tmp_path):
    listing = tmp_path / "extras"
    write_whole(str(listing), b"checkpoint-5")
    with listing.open() as earlier:
        write_whole(str(listing), b"checkpoint-10")
        assert earlier.read() == "checkpoint-5"
    assert [it.read_text() for it in tmp_path.iterdir()] == ["checkpoint-10"]
