"""usage: python -m spinlane.mooncake SCRIPT [ARG...]
       python -m spinlane.mooncake -m MODULE [ARG...]

Runs an unchanged Python program, and the processes that it starts, with mooncake.engine resolving
to spinlane. SCRIPT is a file, or a command on PATH such as vllm.
"""

import sys

from .._launch import main
from ._launcher import activate

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], __doc__, activate))
