from briskgate.worker import pace


def test_fetching_pauses_for_a_while_when_computing_is_faster(monkeypatch, caplog):
    now = 100.0
    monkeypatch.setattr(pace.time, "monotonic", lambda: now)
    judge = pace.Pace()
    judge.note_step(
        tokens=1, prompt_tokens=0, seconds=1.0
    )  # a decode step says nothing about prompts
    judge.note_step(tokens=100, prompt_tokens=100, seconds=0.1)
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
    judge.note_step(tokens=128, prompt_tokens=128, seconds=0.125)
    judge.note_step(tokens=2, prompt_tokens=0, seconds=1 / 128)
    assert [judge.tokens_in(seconds) for seconds in (1 / 16, 0.001, None)] == [64, 8, None]


def test_a_slow_model_reads_as_many_tokens_as_are_nearly_free_unless_the_prompt_is_short():
    """Its weights take 140 ms to read, and each row 25 ms to compute."""
    judge = pace.Pace()
    judge.note_step(tokens=64, prompt_tokens=64, seconds=1.6)
    judge.note_step(tokens=1, prompt_tokens=0, seconds=0.14)
    assert [judge.tokens_in(0.04, is_short=each) for each in (False, True)] == [6, 32]
