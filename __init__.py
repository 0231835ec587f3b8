"""plainfit as a library: `plainfit.train(DATA)` and `plainfit.load(MODEL)`. The scripts do not use this file."""

import builtins
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

FOLDER = Path(__file__).resolve().parent
SIBLINGS = {"extras", *(file.stem for file in FOLDER.glob("[!_]*.py"))}


def load(weights: str | os.PathLike, device: Any = "auto", **options: Any) -> Any:
    """A run folder, checkpoint, ONNX file or timm model's name, ready for `.predict(x)` and `.probabilities(list)`.
    `options` are predict.py's flags for the model, such as `model="resnet50"` and `class_map` for bare weights."""
    return importlib.import_module(f"{__name__}.classifiers").for_application(weights, device, options)


def train(data: str | os.PathLike, **options: Any) -> Any:
    """Trains or resumes as train.py does, with its options as arguments, and returns what `load` would."""
    cfg = importlib.import_module(f"{__name__}.extras.from_python").train(data, options)
    return load(cfg.output_dir, cfg.device)


class TrainModule(ModuleType):
    """Importing `plainfit.train`, the script, puts it in the place of the function above. So it can be called too."""

    __call__ = staticmethod(train)


def import_sibling_first(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    if level == 0 and name.partition(".")[0] in SIBLINGS:
        builtins.__import__(f"{__name__}.{name}", fromlist=fromlist)
        return sys.modules[f"{__name__}.{name}"]
    return builtins.__import__(name, globals, locals, fromlist, level)


class SiblingLoader(importlib.machinery.SourceFileLoader):
    """The scripts say `import config`, and an application may have a config.py of its own. So inside our modules, and
    only there, an import looks at this folder first, and what it finds is known to Python as `plainfit.config`."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_sibling_first}
        if module.__name__ == f"{__name__}.train":
            module.__class__ = TrainModule
        super().exec_module(module)

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        if not name.startswith(f"{__name__}."):
            return None
        parts = name.removeprefix(f"{__name__}.").split(".")
        file = FOLDER.joinpath(*parts).with_suffix(".py")
        if parts[0] not in SIBLINGS or not file.is_file():  # Python itself finds the package `extras`
            return None
        return importlib.util.spec_from_loader(name, cls(name, str(file)))


sys.meta_path.insert(0, SiblingLoader)
