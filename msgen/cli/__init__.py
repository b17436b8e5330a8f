"""What the subcommands do. `msgen_cli` parses their flags."""

import argparse

from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError

from . import answering, preparing, scoring
from .terminal import complain

COMMANDS = {
    "ask": answering.ask,
    "predict": answering.predict,
    "calibrate": answering.calibrate,
    "demo": answering.demo,
    "evaluate": scoring.evaluate,
    "submission": scoring.submission,
    "prepare": preparing.prepare,
    "train": preparing.train,
}


def run(args: argparse.Namespace) -> int:
    """Run `args.command` and return its exit status."""
    try:
        return COMMANDS[args.command](args) or 0
    except (OSError, ValueError, FloatingPointError, StrictDataclassError, SafetensorError) as error:
        complain(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        complain("interrupted")
        return 130
