"""Make a trained adapter the package's default: `python examples/export_default.py runs/default`."""

import argparse
import shutil
from pathlib import Path

from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file, save_file

from msgen.adapters import BOX_MODULES, read_stamp
from msgen.building import hub_ids
from msgen.checkpoints import DEFAULT_FOLDER


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter", type=Path)
    parser.add_argument("--earlier", type=Path, help="the adapter that this one was trained on from")
    parser.add_argument("--earlier_share", type=float, default=0.25, help="to average in, outside the box proposals")
    args = parser.parse_args()
    folder = args.adapter
    if not hub_ids(read_stamp(folder).donor):
        raise SystemExit(f"{folder} was not trained on a donor given by its Hub id, so others could not load it")
    weights = load_file(folder / SAFETENSORS_WEIGHTS_NAME)
    for name, value in load_file(args.earlier / SAFETENSORS_WEIGHTS_NAME).items() if args.earlier else ():
        if value.is_floating_point() and not any(f".{module}." in name for module in BOX_MODULES):
            weights[name] = weights[name].lerp(value, args.earlier_share)
    weights = {name: value.bfloat16() if value.is_floating_point() else value for name, value in weights.items()}
    save_file(weights, DEFAULT_FOLDER / SAFETENSORS_WEIGHTS_NAME, {"format": "pt"})
    shutil.copyfile(folder / CONFIG_NAME, DEFAULT_FOLDER / CONFIG_NAME)


if __name__ == "__main__":
    main()
