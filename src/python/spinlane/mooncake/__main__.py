"""usage: python -m spinlane.mooncake SCRIPT [ARG...]
       python -m spinlane.mooncake -m MODULE [ARG...]

Runs an unchanged Python program, and the processes that it starts, with mooncake.engine resolving
to spinlane. SCRIPT is a file, or a command on PATH such as vllm.
"""

import os
import shutil
import sys
from pathlib import Path

from ._launcher import activate


def main(arguments: list[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__, end="")
        return 0
    if not arguments or arguments == ["-m"]:
        print(__doc__, end="", file=sys.stderr)
        return 2
    command = [sys.executable, *arguments]
    if not arguments[0].startswith("-") and not Path(arguments[0]).is_file():
        # A command names its own interpreter, and may be a shell wrapper around it.
        found = shutil.which(arguments[0]) or shutil.which(
            arguments[0], path=Path(sys.executable).parent
        )
        command = [found, *arguments[1:]] if found else command
    activate()
    os.execv(command[0], command)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
