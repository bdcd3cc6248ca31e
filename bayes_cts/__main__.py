"""`python -m bayes_cts` is the same as `bayes-cts`."""

import sys

from bayes_cts.cli import main

if __name__ == "__main__":
    sys.exit(main())
