"""From settings to a plan, and from a plan to a runner. Each runner is imported only if chosen."""

import logging
from pathlib import Path

from msgspec.structs import replace

from briskgate.errors import Float16OverflowError
from briskgate.extras import require_torch
from briskgate.protocol import Load, Plan, Planned, Source
from briskgate.runners import hardware
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.plan import choose
from briskgate.runners.pooling.plan import plan_pooling
from briskgate.runners.pooling.recipe import find_task, read_recipe
from briskgate.runners.pooling.runner import PoolingRunner
from briskgate.runners.runner import Runner
from briskgate.runners.source import prepare
from briskgate.runners.survey import survey

log = logging.getLogger(__name__)


def plan_model(load: Load) -> Planned:
    if load.lora:
        from briskgate.runners.adapters.preparation import prepare_adapter

        base = replace(load, lora=None)
        planned = Planned(load.source, load.plan) if load.source and load.plan else plan_model(base)
        return replace(
            planned, adapter=prepare_adapter(load.lora, base, planned.source, planned.plan)
        )
    source = load.source or prepare(load)
    checkpoint = Checkpoint(Path(source.folder))
    task = load.task or find_task(checkpoint.folder, checkpoint.config)
    model = survey(checkpoint, load, task)
    machine = hardware.detect(load.device)
    generates = task == "generate"
    plan = choose(load, model, machine) if generates else plan_pooling(load, task, model, machine)
    if plan.runner == "torch":  # for what only the weights' shapes show
        require_torch(f"{load.model} would run on torch ({plan.reason}), and so")
    on_gpus = [gpu.free_bytes for gpu in machine.gpus if gpu.name in plan.devices]
    free_bytes = min(on_gpus, default=machine.free_ram)
    if not generates:
        context = read_recipe(checkpoint, task, load.max_context).context
        return Planned(source, plan, free_bytes, context)
    if not load.draft_model:
        return Planned(source, plan, free_bytes, model.context)

    from briskgate.runners.draft_plan import plan_draft

    draft = plan_draft(load.draft_model, load, source, plan)
    return Planned(
        replace(source, draft=draft.source), replace(plan, draft=draft), free_bytes, model.context
    )


def load_runner(load: Load, source: Source, plan: Plan) -> tuple[Runner, Plan]:
    """Also returns the plan, which changes if `auto` chose float16 and the model overflows it."""
    folder = Path(source.folder)
    if plan.runner == "cpu":
        from briskgate.runners.cpu.runner import CpuRunner

        return CpuRunner(folder, load, plan), plan

    from briskgate.runners.torch.runner import TorchRunner

    try:
        return TorchRunner(folder, load, plan), plan
    except Float16OverflowError:
        if load.dtype != "auto":
            raise
    log.warning("%s overflows float16, and will be loaded again in a wider type", load.model)
    hardware.release_gpu_memory()
    model = replace(survey(Checkpoint(folder), load), overflows_float16=True)
    return load_runner(load, source, choose(load, model, hardware.detect(load.device)))


def load_pooling_runner(load: Load, source: Source, plan: Plan) -> PoolingRunner:
    checkpoint = Checkpoint(Path(source.folder))
    recipe = read_recipe(checkpoint, plan.task, load.max_context)
    if plan.runner == "cpu":
        from briskgate.runners.cpu.bert.loading import load_bert

        return load_bert(checkpoint, recipe, source, load, plan)

    from briskgate.runners.torch.pooling import load_torch_pooling

    return load_torch_pooling(checkpoint, recipe, load, plan)
