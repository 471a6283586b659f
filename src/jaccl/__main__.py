"""`python -m jaccl`."""

import sys

from jaccl._cli import main

if __name__ == "__main__":
    sys.exit(main())
