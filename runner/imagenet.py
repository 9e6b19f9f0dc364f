"""`python -m runner.imagenet`."""

import sys

from runner.cli.imagenet import main

if __name__ == "__main__":
    sys.exit(main())
