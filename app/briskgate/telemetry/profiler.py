"""Samples the calling thread with pyinstrument, which works from within the process. py-spy and
perf read another process, which an unprivileged container may forbid."""

import os
from collections import defaultdict
from collections.abc import Callable

from briskgate.protocol import Profile

INTERVAL_SECONDS = 0.001


def start_profiler() -> Callable[[], Callable[[], Profile]]:
    """Returns what stops it, on this thread. That returns what adds the samples up, on any."""
    from pyinstrument import Profiler
    from pyinstrument.frame_info import frame_info_get_identifier

    profiler = Profiler(INTERVAL_SECONDS, async_mode="disabled")
    profiler.start()

    def stop() -> Callable[[], Profile]:
        session = profiler.stop()

        def label(frame: str) -> str:
            function, path, _ = frame_info_get_identifier(frame).split("\0")
            if not os.path.isabs(path):  # noqa: PTH117
                return function
            return f"{function} ({session.shorten_path(path)})"

        def add_up() -> Profile:
            raw: defaultdict[tuple[str, ...], float] = defaultdict(float)
            for frames, seconds in session.frame_records:
                raw[tuple(frames[1:])] += seconds  # the first is the thread
            return Profile([(list(map(label, frames)), each) for frames, each in raw.items()])

        return add_up

    return stop
