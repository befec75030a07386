"""Files and folders that a command writes: whole or not at all, and over nothing unless told."""

import contextlib
import itertools
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from briskgate.errors import StartupError

MODEL_MARKS = ("*.safetensors", "pytorch_model*.bin")


class Output:
    """Checked when it is made, so that hours of work do not end in a refusal."""

    def __init__(
        self, path: str | Path, *, overwrite: bool, is_folder: bool = False, argument: str = "--out"
    ) -> None:
        self._argument = argument  # that names it, on the command line
        self.path = Path(path).expanduser().resolve()
        self._shown, self._overwrite, self._is_folder = str(path), overwrite, is_folder
        self._check()
        home = next(parent for parent in self.path.parents if parent.exists())
        if not home.is_dir() or not os.access(home, os.W_OK):
            raise StartupError(f"Cannot write {self}: {home} is not a writable folder.")

    def __str__(self) -> str:
        return self._shown

    def spare(self, *inputs: str | Path | None) -> None:
        """Refuses to take the place of what the command reads."""
        for given in (Path(each).expanduser() for each in inputs if each):
            if given.exists() and given.resolve().is_relative_to(self.path):
                raise StartupError(
                    f"Writing {self} would delete {given}. Choose another {self._argument}."
                )

    def beside(self, ending: str) -> Path:
        return self.path.with_name(f"{self.path.name}.{ending}")

    def write(self, content: bytes) -> None:
        with self.writing() as partial:
            partial.write_bytes(content)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """Gives a path to fill, which then takes the output's place."""
        partial = self.beside(f"{secrets.token_hex(4)}.partial")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self._is_folder:
                partial.mkdir()
            yield partial
            for file in partial.rglob("*") if self._is_folder else [partial]:
                _sync(file)
        except BaseException as error:
            _remove(partial)
            if isinstance(error, OSError):
                raise StartupError(f"Cannot write {self}: {error.strerror or error}.") from None
            raise
        old = partial.with_suffix(".old")
        try:
            self._check()  # something may have appeared there since
            if self._is_folder and self.path.exists():
                self.path.rename(old)
            partial.replace(self.path)
        except (StartupError, OSError) as error:
            raise StartupError(f"{error} The result is kept in {partial}.") from None
        _remove(old)

    def _check(self) -> None:
        if not self.path.exists():
            return
        if self.path.is_dir() != self._is_folder:
            kind = "a file" if self._is_folder else "a folder"
            raise StartupError(f"{self} is {kind}. Choose another {self._argument}.")
        if self._is_folder and Path.cwd().is_relative_to(self.path):
            raise StartupError(f"{self} holds the current folder. Choose another {self._argument}.")
        if self.path.is_mount():
            raise StartupError(f"{self} is a mount, which cannot be replaced. Name a folder in it.")
        if self._is_folder and not any(self.path.iterdir()):
            return
        if not self._overwrite:
            raise StartupError(
                f"{self} exists. Choose another {self._argument}, or add --overwrite."
            )
        if self._is_folder and not any(any(self.path.glob(mark)) for mark in MODEL_MARKS):
            raise StartupError(f"{self} holds no model, so even --overwrite will not delete it.")


def report_files(name: str | None, default: str, *, overwrite: bool) -> tuple[Output, Output]:
    """NAME.json and NAME.png. With no name given, the first that is free."""
    if name is None:
        names = itertools.chain([default], (f"{default}-{n}" for n in itertools.count(2)))
        name = next(
            each
            for each in names
            if overwrite or not any(Path(each + end).exists() for end in (".json", ".png"))
        )
    elif name.endswith("/") or Path(name).expanduser().is_dir():
        name = str(Path(name, default))
    stem = name.removesuffix(".json").removesuffix(".png")
    return Output(f"{stem}.json", overwrite=overwrite), Output(f"{stem}.png", overwrite=overwrite)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
