from pathlib import Path

from briskgate.protocol import Load
from briskgate.runners.runner import Runner
from briskgate.worker.process import main


def load_runner(folder: Path, load: Load) -> Runner:
    from briskgate.runners.cpu.runner import CpuRunner  # Numba's import can wait for the download

    return CpuRunner(folder, load)


main(load_runner)
