"""Make a trained adapter the package's default: `python examples/export_default.py runs/default`."""

import argparse
import shutil
from pathlib import Path

from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file, save_file

from msgen.adapters import read_stamp
from msgen.building import hub_ids
from msgen.checkpoints import DEFAULT_FOLDER


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter", type=Path)
    folder = parser.parse_args().adapter
    if not hub_ids(read_stamp(folder).donor):
        raise SystemExit(f"{folder} was not trained on a donor given by its Hub id, so others could not load it")
    weights = load_file(folder / SAFETENSORS_WEIGHTS_NAME)
    weights = {name: value.bfloat16() if value.is_floating_point() else value for name, value in weights.items()}
    save_file(weights, DEFAULT_FOLDER / SAFETENSORS_WEIGHTS_NAME, {"format": "pt"})
    shutil.copyfile(folder / CONFIG_NAME, DEFAULT_FOLDER / CONFIG_NAME)


if __name__ == "__main__":
    main()
