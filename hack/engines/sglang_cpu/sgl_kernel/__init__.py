"""Lets SGLang's own wheel start on a CPU: every kernel can be imported, and calling one raises."""

import importlib.abc
import importlib.machinery
import sys

from . import on_cpu


def _absent_kernels(module):
    def lookup(name):
        if name.startswith("__"):
            raise AttributeError(name)

        def kernel(*_, **__):
            raise NotImplementedError(f"{module}.{name} needs a GPU")

        return kernel

    return lookup


class _Submodules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        # SGLang has its own fallback for scalar_type.
        if name.startswith("sgl_kernel.") and name != "sgl_kernel.scalar_type":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__getattr__ = _absent_kernels(module.__name__)


__getattr__ = _absent_kernels(__name__)
sys.meta_path.append(_Submodules())
on_cpu.install()
