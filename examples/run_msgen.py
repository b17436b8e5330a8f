"""Train or evaluate MSGeN: `accelerate launch examples/run_msgen.py [RECIPE.yaml] [flags]`.

`--help` lists the flags; docs/training.md explains them.
"""

import sys

from msgen_cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
