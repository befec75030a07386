"""Plans a pooling model, which takes those of the settings that mean something to it."""

from msgspec.structs import replace

from briskgate.protocol import Load, Plan, Task
from briskgate.runners.plan import Hardware, Survey, choose

WORKING_BYTES = 32 * 2**20  # for a step's activations. It has no KV cache


def plan_pooling(load: Load, task: Task, model: Survey, hardware: Hardware) -> Plan:
    """A --quantization 4bit is meant for a chat model beside it, and would spoil its results."""
    is_4bit = load.quantization == "4bit"
    own = replace(
        load,
        quantization="auto" if is_4bit else load.quantization,
        kv_bytes=WORKING_BYTES,
        may_grow_kv=False,
    )
    plan = choose(own, model, hardware)
    return replace(
        plan,
        task=task,
        reason=plan.reason + "; 4bit is only for models that generate" * is_4bit,
    )
