"""Stands in for SGLang's compiled CPU kernels, which no released wheel has.

Every name imports, and raises if it is called. With the torch_native backend none is.
"""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*arguments, **keywords):
        raise NotImplementedError(f"sgl_kernel.{name}")

    return missing
