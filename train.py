"""The same as `autorel train`."""

import sys

from autorel.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
