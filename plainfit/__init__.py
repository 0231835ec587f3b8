"""plainfit as a library: `plainfit.train(DATA)` and `plainfit.load(MODEL)`.

The packages below hold what the scripts call, in layers: docs/editing.md has the map. This file runs before every
script, so it imports nothing that is slow.
"""

import os
from typing import Any


def load(weights: str | os.PathLike, device: Any = "auto", **options: Any) -> Any:
    """A run folder, checkpoint, ONNX file or timm model's name, ready for `.predict(x)` and `.probabilities(list)`.

    `options` are predict.py's flags for the model, such as `threshold={"defect": 0.1}` and `class_map`."""
    from plainfit import errors
    from plainfit.models import exported
    from plainfit.options import arguments
    from plainfit.scores import answers

    args = arguments.of_load(weights, options)
    if exported.is_onnx(args.weights):
        return answers.as_asked(exported.load(args.weights, args, str(device or "auto")), args)
    errors.optional_import("timm", "torch torchvision timm")
    from plainfit.models import loading

    return loading.for_application(args, device)


def train(data: str | os.PathLike, **options: Any) -> Any:
    """Trains or resumes as train.py does, with its options as arguments, and returns what `load` would."""
    from plainfit import from_python

    run_folder, device, extra_import = from_python.train(data, options)
    return load(run_folder, device, extra_import=extra_import)
