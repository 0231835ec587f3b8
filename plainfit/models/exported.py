"""An exported ONNX file, run with NumPy, Pillow and ONNX Runtime alone. Nothing here may import torch."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from plainfit.downloads import refuse_lfs_pointer
from plainfit.errors import UnreadableImage, UserError, abbreviate, optional_import
from plainfit.imaging.images import Encoded
from plainfit.imaging.preprocess import Preprocess
from plainfit.job.process import CORES, batched, in_threads
from plainfit.models.patch_maps import threshold_level
from plainfit.options.options import Config
from plainfit.scores import answers

BATCH_PIXELS = 2 * 224 * 224  # small batches stay in the processor's cache


@dataclass
class ExportedModel:
    """Its fields and its public methods are like those of a `Classifier`."""

    session: Any
    name: str
    classes: list[str]
    preprocess: Preprocess
    temperature: float
    descriptions: list[str] | None
    thresholds: list[float] | None
    set_thresholds: dict[str, float] = field(default_factory=dict)
    kept_outputs: list[int] | None = None
    good_class: str | None = None
    patch_scale: list[float] | None = None  # the model's steepness, and the `threshold_level` that it was exported at

    def logits(self, pixels: np.ndarray) -> np.ndarray:
        logits = self.session.run(["logits"], {"pixels": pixels})[0]
        if not np.isfinite(logits).all():
            raise UserError("the model's output is not finite: its weights have diverged. Train with a lower lr.")
        return logits if self.kept_outputs is None else logits[:, self.kept_outputs]

    def patch_scores(self, pixels: np.ndarray) -> np.ndarray:
        if not self.patch_scale:
            raise UserError("this ONNX file has no patch_scores. Export the model again.")
        steepness, exported_level = self.patch_scale
        scores = self.session.run(["patch_scores"], {"pixels": pixels})[0]
        return scores * np.float32(exported_level / threshold_level(self, steepness))

    def run(
        self,
        keys: Iterable,
        fetch: Callable[[Any], Encoded],
        batch_size: int | None = None,
        threads: int = CORES,
        flip: bool = False,
    ) -> Iterator[tuple[list, dict[Any, str], np.ndarray]]:
        """For each batch, in order: (its keys, why some were unreadable, the probabilities of the others)."""

        def work(batch: list) -> tuple[list, dict[Any, str], np.ndarray]:
            views, errors = [], {}
            for key in batch:
                try:
                    views.append(self.preprocess.evaluation_view(fetch(key)))
                except UnreadableImage as reason:
                    errors[key] = str(reason)
            if not views:
                return batch, errors, np.empty((0, len(self.classes)), np.float32)
            logits = self.logits(pixels := np.stack(views))
            logits = (logits + self.logits(pixels[:, :, ::-1].copy())) / 2 if flip else logits
            return batch, errors, answers.calibrated(logits, self)

        height, width = self.preprocess.img_size
        return in_threads(work, batched(keys, batch_size or min(64, max(1, BATCH_PIXELS // (height * width)))), threads)

    def probabilities(self, images: Sequence[Encoded]) -> np.ndarray:
        listed = answers.listed_images(images)
        found = [np.empty((0, len(self.classes)), np.float32)]
        for _, errors, probabilities in self.run(range(len(listed)), listed.__getitem__):
            answers.refuse_unreadable(listed, errors)
            found.append(probabilities)
        return np.concatenate(found)

    def predict(self, image: Encoded | Sequence[Encoded], unfamiliar: bool = False) -> Any:
        if unfamiliar:
            raise UserError("unfamiliar needs the run's checkpoint, and not its ONNX file")
        images: Any = image if isinstance(image, list | tuple) else [image]
        found = answers.answers(self.probabilities(images), self)
        return found if images is image else found[0]


def is_onnx(location: str) -> bool:
    return location.lower().endswith(".onnx") and not os.path.isdir(location)


def open_session(path: str) -> Any:
    if not os.path.exists(path):
        raise UserError(f"{path} does not exist")
    refuse_lfs_pointer(Path(path))
    optional_import("onnxruntime", "onnxruntime")
    import onnxruntime  # a statement too, so that PyInstaller finds the package

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # each core runs batches of its own, and a fork finds no pool of threads
    options.log_severity_level = 4
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no base class
        raise UserError(f"{path} is damaged or is not an ONNX file: {error}") from None


def load(path: str, args: Config | None = None, device: str = "cpu") -> ExportedModel:
    """Refuses those of the `args` that would change the model."""
    if device not in ("auto", "cpu") or getattr(args, "amp", False):
        raise UserError("an ONNX file runs on the CPU, as it was exported. Drop --device and --amp.")
    session = open_session(path)
    stored = session.get_modelmeta().custom_metadata_map
    if not {"classes", "preprocess"} <= stored.keys():
        raise UserError(f"{path} has no class names or resize settings. Write it with export.py.")
    values = {key: json.loads(stored[key]) for key in ("name", "classes", "descriptions", "temperature")}
    thresholds = json.loads(stored.get("thresholds", "null"))
    model = ExportedModel(
        session,
        **values,
        preprocess=Preprocess(**json.loads(stored["preprocess"])),
        thresholds=thresholds if isinstance(thresholds, list) else None,
        set_thresholds=json.loads(stored.get("set_thresholds", "{}")),
        **{key: json.loads(stored.get(key, "null")) for key in ("good_class", "patch_scale")},
    )
    own = vars(model.preprocess) | {"in_chans": len(model.preprocess.mean), "model": model.name, "model_kwargs": {}}
    if changed := [key for key in own if not is_same(getattr(args, key, None), own[key])]:
        raise UserError(
            f"the model and the preprocessing of {path} are fixed. To change {abbreviate(changed)}, export it again."
        )
    return model


def is_same(given: Any, stored: Any) -> bool:
    """One number stands for all, and a model's name for any of its weights."""
    if isinstance(given, list) and len(given) == 1:
        return set(stored or []) == set(given)
    return not given or given == stored or (isinstance(given, str) and given.split(".")[0] == stored.split(".")[0])
