"""LoRA on the user's chats."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from briskgate.corpus.record import Record
from briskgate.errors import StartupError, first_line
from briskgate.hashing import digest
from briskgate.optimize.batches import BATCH_TOKENS, Marks, Padded, judge, mixed_precision, predict
from briskgate.optimize.candidate import Candidate
from briskgate.optimize.examples import Encoder, Example
from briskgate.optimize.resumption import Bookmark, alone_on, deferred_interruptions
from briskgate.optimize.training import Schedule, Trainer
from briskgate.optimize.workbench import Workbench, write_record
from briskgate.outputs import Output
from briskgate.progress import progress, say
from briskgate.runners.checkpoint import Checkpoint
from briskgate.runners.source import prepare


@dataclass(frozen=True, kw_only=True)
class Recipe:
    epochs: float
    batch_size: int
    learning_rate: float
    rank: int
    max_length: int
    seed: int


def tune(
    candidate: Candidate,
    recipe: Recipe,
    records: list[Record],
    held_out: list[Record],
    out: Output,
    *,
    merge: bool,
    restart: bool,
) -> list[Marks]:
    """Before and after, unless nothing is held out."""
    load = candidate.load
    source = prepare(load)
    out.spare(source.base_folder)
    if source.folder != source.base_folder and not merge:
        raise StartupError(f"{load.model} is an adapter. To tune on top of it, add --merge.")
    encoder = Encoder(source, recipe.max_length)
    examples = encoder.encode_all(records, "the data")
    judged = encoder.encode_all(held_out, "the held-out data") if held_out else []
    weights = Checkpoint(Path(source.folder)).digest(Path(load.cache_dir))
    flags = {f"--{name.replace('_', '-')}": value for name, value in asdict(recipe).items()}
    bookmark = Bookmark(out, {"the model": weights, "the data": digest(examples), **flags})
    workbench = Workbench(source, load, copies=2)

    with alone_on(out), workbench.advising("Try a lower --max-length, or --device cpu."):
        saved, model = None if restart else bookmark.read(), workbench.load()
        say(f"Learning from {len(examples)} chats, with {len(judged)} held out")
        marks = [judge(model, judged)] if judged else []
        adapted = _adapt(model, recipe, max(len(each.tokens) for each in examples))
        _train(model, examples, recipe, bookmark, saved)
        marks += [judge(model, judged)] if judged else []
        with out.writing() as folder:
            if merge:  # in the working precision, since a narrower one would round the updates away
                workbench.save(adapted.merge_and_unload(), folder)
            else:
                is_local = Path(load.model).expanduser().is_dir()
                name = source.folder if is_local else load.model
                adapted.peft_config["default"].base_model_name_or_path = name
                adapted.save_pretrained(folder, save_embedding_layers=False)
                (folder / "README.md").unlink(missing_ok=True)  # an empty form
                workbench.copy_text_files(folder)
            found = [each._asdict() for each in marks]
            base = Checkpoint(Path(source.folder)).weights_digest(Path(load.cache_dir))
            origin = {"tuned_from": load.model, "base_digest": base}
            write_record(folder, {**origin, **asdict(recipe), "held_out": found})
        bookmark.path.unlink(missing_ok=True)
    return marks


def _adapt(model: Any, recipe: Recipe, longest: int) -> Any:
    """Puts LoRA into every projection of `model`, in place, and returns peft's wrapper of it."""
    import peft  # only now, since it imports bitsandbytes

    torch.manual_seed(recipe.seed)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=recipe.rank,
        lora_alpha=2 * recipe.rank,
        target_modules="all-linear",
        fan_in_fan_out=any(type(each).__name__ == "Conv1D" for each in model.modules()),
    )
    if longest > BATCH_TOKENS and model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise StartupError(f"peft cannot adapt this model: {first_line(error)}") from None


def _train(
    model: Any,
    examples: list[Example],
    recipe: Recipe,
    bookmark: Bookmark,
    saved: dict[str, Any] | None,
) -> None:
    def loss(batch: Padded) -> Tensor:
        with mixed_precision(model):
            return cross_entropy(predict(model, batch), batch.labels, reduction="sum")

    steps = math.ceil(recipe.epochs * math.ceil(len(examples) / recipe.batch_size))
    schedule = Schedule(
        steps=steps,
        batch_size=recipe.batch_size,
        learning_rate=recipe.learning_rate,
        seed=recipe.seed,
    )
    trainer = Trainer(model.train(), examples, schedule, loss)
    if saved:
        trainer.restore(saved)
        say(f"Resuming after step {trainer.steps_done} of {steps}")
    with deferred_interruptions() as interrupted:
        with progress("Tuning", steps, "step", trainer.steps_done) as bar:
            while not (trainer.is_done or interrupted):
                bar.set_postfix_str(f"loss {trainer.step():.3f}", refresh=False)
                bar.update()
                if bookmark.is_due:
                    bookmark.write(trainer.state())
        bookmark.write(trainer.state())
        if interrupted:
            say(f"Stopped after step {trainer.steps_done}. Repeat the command to resume.")
    model.eval()
