from briskgate.worker import pace


def test_fetching_pauses_for_a_while_when_computing_is_faster(monkeypatch, caplog):
    now = 100.0
    monkeypatch.setattr(pace.time, "monotonic", lambda: now)
    judge = pace.Pace()
    judge.note_step(tokens=1, seconds=1.0)  # a decode step says nothing about prompts
    judge.note_step(tokens=100, seconds=0.1)
    judge.note_fetch(tokens=100, seconds=0.09)
    assert judge.favours_fetching
    judge.note_fetch(tokens=200, seconds=0.3)
    assert not judge.favours_fetching
    assert "took 300 ms, and computing them takes 200" in caplog.text
    now += pace.PAUSE_SECONDS
    assert judge.favours_fetching


def test_chunks_are_sized_by_what_was_timed():
    judge = pace.Pace()
    assert judge.tokens_in(0.05) is None
    judge.note_step(tokens=128, seconds=0.125)
    judge.note_step(tokens=2, seconds=1 / 128)
    assert [judge.tokens_in(seconds) for seconds in (1 / 16, 0.001, None)] == [64, 32, None]
