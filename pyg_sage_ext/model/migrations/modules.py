"""The modules in which an earlier release's pickles look for classes that have moved since."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_PACKAGE = __name__.partition(".")[0]

# For each former module, where each class is now. A network and a schema of format 1 come back as
# plain holders, from which `TrainedModel` builds today's.
_MOVED = {
    "train.trained": {
        "TrainedModel": f"{_PACKAGE}.model.trained:TrainedModel",
        "Prediction": f"{_PACKAGE}.tasks.classification:Prediction",
    },
    "train.network": {"Network": "torch.nn:Module"},
    "train.schema": {"Schema": "types:SimpleNamespace"},
    **{
        f"data.{old}": {name: f"{_PACKAGE}.graph.{new}:{name}" for name in names}
        for old, new, names in (
            ("schema", "schema", ("Schema", "NodeSchema")),
            ("columns", "encoder", ("Encoder",)),
            ("column_encoders", "column_encoders", ("Numbers", "Dates", "Vectors", "Tokens")),
        )
    },
    "data": {},
}


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> Any:
        places = _MOVED[self.__name__.partition(".")[2]]
        if name not in places:
            raise AttributeError(name)
        module, attribute = places[name].split(":")
        return getattr(import_module(module), attribute)


def register_moved_modules() -> None:
    sys.modules.update({f"{_PACKAGE}.{name}": _Moved(f"{_PACKAGE}.{name}") for name in _MOVED})
