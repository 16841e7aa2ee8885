"""The NIXL back end SPINLANE.

`python -m spinlane.nixl` offers it to an unchanged program, and `install` to the caller's own.
Importing this module does not import NIXL.
"""

from ._loader import NAME, TESTED_RELEASES, install

__all__ = ["NAME", "TESTED_RELEASES", "install"]
