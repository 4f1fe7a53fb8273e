"""`fit`: its settings, the one loop, checkpoints and data-parallel training."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

# A pickle of release 0.1.0 looks for its classes in modules of this package that have moved since.
# Its network and schema come back as plain holders, from which TrainedModel builds today's.
_PICKLED = {
    "TrainedModel": ("pyg_sage_ext.model.trained", "TrainedModel"),
    "Prediction": ("pyg_sage_ext.tasks.classification", "Prediction"),
    "Network": ("torch.nn", "Module"),
    "Schema": ("types", "SimpleNamespace"),
}


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _PICKLED:
            raise AttributeError(name)
        module, attribute = _PICKLED[name]
        return getattr(import_module(module), attribute)


for _name in (f"{__name__}.trained", f"{__name__}.network", f"{__name__}.schema"):
    sys.modules[_name] = _Moved(_name)
