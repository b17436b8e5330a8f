"""A run's output folder: whose it is, and which of its checkpoints are whole."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from transformers import TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

IDENTITY_FILE, LOCK_FILE = "run.json", "run.lock"
POINTER_FOLDER, BASE_FOLDER = "pointer", "base"
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


def holds_run(folder: str | os.PathLike[str]) -> bool:
    """Whether there are weights in it to lose."""
    names = (CONFIG_NAME, ADAPTER_CONFIG_NAME, POINTER_FOLDER, BASE_FOLDER)
    return bool(_checkpoints(Path(folder))) or any(Path(folder, name).exists() for name in names)


def last_whole_checkpoint(folder: str | os.PathLike[str]) -> str | None:
    return next((str(path) for path in reversed(_checkpoints(Path(folder))) if _is_whole(path)), None)


@contextmanager
def claim_output(args: TrainingArguments, identity: dict[str, Any]) -> Iterator[str | None]:
    """Keep the output folder for this run, and give the checkpoint that it resumes from.

    `identity` is what a run must repeat in order to count as the one that began there.
    """
    output, wanted = Path(str(args.output_dir)), str(args.resume_from_checkpoint or "false")
    named = None if wanted.lower() in ("false", "true", "last") else wanted
    with ExitStack() as stack:
        with args.main_process_first():
            if args.should_save:
                output.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock(output / LOCK_FILE, timeout=0))
                except Timeout:
                    raise FileExistsError(f"a run is training in {output}; choose another --output_dir") from None
                if named is not None and not _is_whole(Path(named)):
                    raise FileNotFoundError(f"{named} is not a whole checkpoint of a training run")
                _take_over(output, json.loads(json.dumps(identity)), wanted.lower() != "false", named)
        yield named or last_whole_checkpoint(output)


def write_json(path: Path, value: Any) -> None:
    """A kill leaves the old file or the new one."""
    (unfinished := path.with_suffix(".unfinished")).write_text(json.dumps(value, indent=1), encoding="utf-8")
    unfinished.replace(path)


def _take_over(output: Path, identity: dict[str, Any], resumes: bool, named: str | None) -> None:
    path, last = output / IDENTITY_FILE, last_whole_checkpoint(output)
    if holds_run(output):
        # Without a checkpoint, a run that was killed starts again; a finished one, or any other model, is left alone.
        is_open = last is not None or (path.exists() and not _is_whole(output))
        if not (resumes and is_open and (named is None or (last is not None and os.path.samefile(named, last)))):
            advice = ", or continue it with --resume_from_checkpoint last" if is_open else ""
            raise FileExistsError(f"{output} holds another run; choose another --output_dir{advice}")
        begun = json.loads(path.read_bytes()) if path.exists() else identity
        if other := [name for name in identity if begun.get(name) != identity[name]]:
            raise FileExistsError(f"the run in {output} has another {', '.join(other)}; choose another --output_dir")
    write_json(path, identity)
    # Or Trainer would count them among those that it keeps.
    for folder in (output, output / POINTER_FOLDER):
        for checkpoint in reversed(_checkpoints(folder)):
            if _is_whole(checkpoint):
                break
            shutil.rmtree(checkpoint)


def _checkpoints(folder: Path) -> list[Path]:
    found = {int(match[1]): path for path in folder.glob("*") if (match := _CHECKPOINT.fullmatch(path.name))}
    return [found[step] for step in sorted(found)]


def _is_whole(checkpoint: Path) -> bool:
    """Trainer writes its state last."""
    with suppress(FileNotFoundError, ValueError):
        return bool(json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes()))
    return False
