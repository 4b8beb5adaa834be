"""The same as `autorel evaluate`."""

import sys

from autorel.cli import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
