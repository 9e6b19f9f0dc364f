"""`python -m runner.report`."""

import sys

from runner.cli.report import main

if __name__ == "__main__":
    sys.exit(main())
