"""Make a trained adapter the package's default: `python examples/export_default.py runs/default`."""

import argparse
import shutil
from pathlib import Path

from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file, save_file
from transformers.utils import CONFIG_NAME

from msgen.checkpoints import ADAPTER_FILE, DEFAULT_FOLDER


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter", type=Path)
    folder = parser.parse_args().adapter
    weights = {name: value.bfloat16() for name, value in load_file(folder / SAFETENSORS_WEIGHTS_NAME).items()}
    save_file(weights, DEFAULT_FOLDER / SAFETENSORS_WEIGHTS_NAME, {"format": "pt"})
    for name in (CONFIG_NAME, ADAPTER_FILE):
        shutil.copyfile(folder / name, DEFAULT_FOLDER / name)


if __name__ == "__main__":
    main()
