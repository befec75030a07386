"""How near one stream's decoding comes to the speed at which the same threads can read memory."""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from benchmarks.local import DEFAULTS, load_local
from briskgate.engine.batch import Batch, Span
from briskgate.runners.cpu.kernels.memory import pointer, prefetch
from briskgate.runners.cpu.kernels.vector import LANES, lane_max, load, maximum, zeros
from briskgate.settings import Settings
from briskgate.settings.schema import DEFAULT_MODEL

POSITION, ROUNDS, REPEATS = 256, 40, 8
DISTANCES = (0, 512, 2048)  # floats to prefetch ahead; the best counts


def read(address: int, count: int, distance: int) -> float:
    start, peaks = pointer(address, numba.float32), zeros(1, numba.float32)
    for i in range(0, count, LANES):
        prefetch(start + i + distance)
        peaks = maximum(peaks, load(start + i))
    return float(lane_max(peaks))


def main(model: str) -> None:
    runner, threads = load_local(model, Settings().cache_dir), DEFAULTS["threads"]
    facts, compiled = runner.facts, numba.njit(read, nogil=True)
    blocks = list(range(POSITION // facts.block_tokens + 1))
    if facts.experts:
        raise SystemExit("A token reads only some of this model's weights. Name a dense one.")
    size = facts.weight_bytes + len(blocks) * facts.kv_bytes // facts.kv_blocks
    shares = np.ones((threads, size // 4 // threads // LANES * LANES), np.float32)
    runner.forward(Batch([Span(list(range(POSITION)), 0, blocks, 0)]))

    def read_often(share: np.ndarray, distance: int) -> None:
        for _ in range(REPEATS):
            compiled(share.ctypes.data, len(share), distance)

    def rate(start: float) -> float:
        return REPEATS * size / (time.perf_counter() - start) / 1e9

    rounds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(ROUNDS):
            rates = []
            for distance in DISTANCES:
                start = time.perf_counter()
                list(pool.map(read_often, shares, [distance] * threads))
                rates.append(rate(start))
            start = time.perf_counter()
            for _ in range(REPEATS):
                runner.forward(Batch([Span([1], POSITION, blocks, 1)]))
            rounds.append([*rates, rate(start)])
    *reads, decoding = zip(*rounds, strict=True)
    best = max(reads, key=statistics.median)
    share = statistics.median(ours / most for ours, most in zip(decoding, best, strict=True))
    print(
        f"A token reads {size / 2**20:.0f} MB. Memory gives {statistics.median(best):.1f} GB/s, "
        f"and decoding takes {statistics.median(decoding):.1f}: {share:.0%}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    main(parser.parse_args().model)
