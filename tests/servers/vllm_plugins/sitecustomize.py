"""NIXL crashes as it loads behind conda-forge's PyTorch: their two protobufs share symbols.

The other order works.
"""

import ctypes
import os
from importlib import metadata

if os.environ.get("SPINLANE_TEST_NIXL_FIRST"):
    wheel = metadata.distribution("nixl-cu13")
    ctypes.CDLL(str(wheel.locate_file(".nixl_cu13.mesonpy.libs/libnixl.so")))
