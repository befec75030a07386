"""Finds the machine's GPUs, without paying for torch's import on a machine that can have none."""

import gc
import importlib.util
import logging
import platform
import sys
from pathlib import Path

import msgspec

from briskgate.cgroups import available_memory
from briskgate.extras import has_torch, how_to_add
from briskgate.runners.plan import Gpu, Hardware
from briskgate.runners.subprocess_task import run_task

log = logging.getLogger(__name__)

GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd", "/dev/nvmap")  # NVIDIA, WSL, ROCm, Jetson


def detect(device: str) -> Hardware:
    is_apple_silicon = (platform.system(), platform.machine()) == ("Darwin", "arm64")
    may_have_gpu = is_apple_silicon or any(Path(driver).exists() for driver in GPU_DRIVERS)
    gpus = []
    if device == "auto" and may_have_gpu and not has_torch():
        log.warning("This machine has a GPU, which needs briskgate[torch]. %s", how_to_add("torch"))
        gpus = [Gpu("gpu", 0, has_bfloat16=False, problem="the GPU needs briskgate[torch]")]
    elif device != "cpu" and (device != "auto" or may_have_gpu):
        gpus = msgspec.convert(run_task("find_gpus"), list[Gpu])
    has_bitsandbytes = importlib.util.find_spec("bitsandbytes") is not None
    return Hardware(available_memory(), gpus, has_bitsandbytes)


def release_gpu_memory() -> None:
    """Of tensors that this process is done with, so that the next plan or step finds it free."""
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.accelerator.is_available():
        torch.accelerator.empty_cache()
