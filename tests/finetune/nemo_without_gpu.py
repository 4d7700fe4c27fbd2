"""Import this first to let nemo_toolkit 2.5 be imported beside a CPU build of torch.

It replaces ModelOpt, a quantisation library that NeMo imports everywhere and that no recipe of ours calls.
"""

import importlib.abc
import importlib.machinery
import sys
from unittest.mock import MagicMock


class _Inert(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "modelopt":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, _Inert())
