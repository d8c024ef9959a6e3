"""``python -m chainer_ext``, the same as ``chainer-ext``."""

import sys

from chainer_ext.cli import main

if __name__ == "__main__":
    sys.exit(main())
