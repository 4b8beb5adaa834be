"""The same as `autorel cascade`."""

import sys

from autorel.cli import main

if __name__ == "__main__":
    main(["cascade", *sys.argv[1:]])
