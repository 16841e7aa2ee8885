"""What the launchers share: running a script, a module or a command in place of this process."""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path


def main(arguments: list[str], usage: str, activate: Callable[[], None]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(usage, end="")
        return 0
    if not arguments or arguments == ["-m"]:
        print(usage, end="", file=sys.stderr)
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
