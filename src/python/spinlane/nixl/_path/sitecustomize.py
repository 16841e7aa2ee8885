"""Under `python -m spinlane.nixl`, installs the back end in each process as that imports NIXL.

NIXL_PLUGIN_DIR would not do: it takes the place of NIXL's own folder, and so of UCX. Any Python
that inherits the environment runs this file, so it imports spinlane only along with NIXL.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from types import ModuleType


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        try:
            from spinlane._log import show
            from spinlane.nixl._loader import offer
        except ImportError as error:
            print(f"{sys.executable} gets no NIXL back end SPINLANE: {error}", file=sys.stderr)
            return
        show()
        offer(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: list[str] | None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if module != "_api" or package.partition("_")[0] != "nixl":
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    spec = PathFinder.find_spec(__name__, [it for it in sys.path if os.path.abspath(it) != here])
    if spec and spec.loader:
        module = sys.modules[__name__] = module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _Finder)  # type: ignore[arg-type]
_run_the_one_that_this_hides()
