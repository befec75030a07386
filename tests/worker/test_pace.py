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
