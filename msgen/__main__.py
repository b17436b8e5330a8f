import sys

from msgen_cli import main

sys.exit(main())
