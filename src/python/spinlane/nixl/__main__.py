"""usage: python -m spinlane.nixl SCRIPT [ARG...]
       python -m spinlane.nixl -m MODULE [ARG...]

Runs an unchanged Python program, and the processes that it starts, with the back end SPINLANE
beside NIXL's own. SCRIPT is a file, or a command on PATH such as vllm.
"""

import os
import sys
from pathlib import Path

from .._launch import main


def activate() -> None:
    # Through the environment it reaches every descendant, however that is started.
    folder = str(Path(__file__).with_name("_path"))
    others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    others = [other for other in others if other and other != folder]
    os.environ["PYTHONPATH"] = os.pathsep.join([folder, *others])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], __doc__, activate))
