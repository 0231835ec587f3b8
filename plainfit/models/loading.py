"""What a user names as a model, to a Classifier: for inference, and as the start of a training run."""

import json
import os
from collections import defaultdict
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset
from timm.utils import natural_key
from torch import nn
from torch.overrides import TorchFunctionMode

from plainfit.downloads import refuse_lfs_pointer
from plainfit.errors import UserError, abbreviate, quoted, read_text, suggestion
from plainfit.imaging.preprocess import Preprocess
from plainfit.job import devices, ranks, runtime
from plainfit.job.process import WORLD_SIZE, in_passing_thread
from plainfit.job.runtime import seed_all
from plainfit.job.spans import announce
from plainfit.logs import log
from plainfit.models import backbones, checkpoint, exported, foreign_weights, inference, models, own_models
from plainfit.models.backbones import traits_of
from plainfit.models.hub import published_config, resolve_preprocess, shape_arguments
from plainfit.models.models import Classifier
from plainfit.names import loosely
from plainfit.options.options import DEFAULTS, Config, chosen_by_user, updated
from plainfit.privacy import public_name
from plainfit.scores import answers
from plainfit.similarity.trained_on import MOST_REMEMBERED
from plainfit.tables.class_lists import read_class_map
from plainfit.tables.table_paths import file_stamp


class OwnGenerator(TorchFunctionMode):
    """A new model draws its first weights at random. Within this, and in this thread alone, it leaves the global
    generator as it is. Saving and restoring that would undo the draws of other threads."""

    DRAWING = frozenset(["uniform_", "normal_", "bernoulli_", "rand", "randn", "randint", "randperm", "normal"])

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator()

    def __torch_function__(self, function: Any, _types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        draws = "generator" in kwargs or getattr(function, "__name__", "") in self.DRAWING
        if draws and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self.generator}
        return function(*args, **kwargs)


def for_application(args: Config, device: Any) -> Classifier:
    """What `plainfit.load` gives. Unlike a script, it changes no setting of the process."""

    def load() -> Classifier:
        with OwnGenerator():
            classifier = for_inference(args)
        return models.optimized(classifier, chosen)

    own_models.import_files(args.extra_import)
    chosen = devices.pick_device(str(device))
    with inference.taking_turns(chosen):
        return in_passing_thread(load)


def for_inference(args: Config) -> Classifier:
    """`args.weights` is a checkpoint, a run folder, an ONNX file, a state dict or a pretrained timm model."""
    return answers.as_asked(saved_by_us(args) or from_elsewhere(args, folder_classes=None), args)


def saved_by_us(args: Config) -> Classifier | None:
    """None for other people's weights, which may need to know a set's classes first."""
    own_models.import_files(getattr(args, "extra_import", []))
    location = args.weights
    if not os.path.exists(location) or checkpoint.is_hub_folder(location):
        return None
    if exported.is_onnx(location):
        return checkpoint.load_onnx(location, args)
    content = checkpoint.read(location)
    return with_overrides(checkpoint.restore(content, location), args) if checkpoint.is_ours(content) else None


def from_elsewhere(args: Config, folder_classes: list[str] | None) -> Classifier:
    location = args.weights
    if os.path.exists(location) and not checkpoint.is_hub_folder(location):
        if not args.model:
            raise UserError(
                f"{location} holds weights alone. Name their architecture with --model, such as --model resnet50."
            )
        return from_architecture(args.model, args, checkpoint.read(location), folder_classes)
    name = hub_model(location) if os.path.exists(location) else location
    if not timm.is_model(traits_of(name).name) and not name.startswith(("hf-hub:", "local-dir:")):
        hint = suggestion(name, timm.list_pretrained()) if os.sep not in name else ""
        raise UserError(f"'{name}' is not a file, a run folder or the name of a timm model.{hint}")
    classifier = from_architecture(name, args, None, folder_classes)
    refuse_other_model(classifier, args)
    return classifier


def hub_model(folder: str) -> str:
    """The model in a folder that was downloaded from the hub."""
    refuse_lfs_pointer(checkpoint.file_of_model(Path(folder)))
    try:
        about = dict(json.loads(read_text(Path(folder, "config.json"))))
    except (ValueError, TypeError):
        raise UserError(f"{folder}/config.json is not a model's description. Download it again.") from None
    for backbone in backbones.BACKBONES:
        if backbone.makers_config and backbone.makers_config.items() <= about.items():
            return backbone.name
    if "architecture" not in about:
        raise UserError(f"{folder} holds a model of Transformers', and only timm's load here: look for timm's copy.")
    return f"local-dir:{folder}"


def refuse_other_model(classifier: Classifier, args: Config) -> None:
    location = args.weights
    if args.model and args.model.split(".")[0] != classifier.name.split(".")[0]:
        raise UserError(f"{location} is a {classifier.name}, not a {args.model}. Drop --model.")


def with_overrides(classifier: Classifier, args: Config) -> Classifier:
    refuse_other_model(classifier, args)
    if args.model_kwargs:
        raise UserError(f"{args.weights} carries its own model arguments. Drop --model-kwargs.")
    old, preprocess = classifier.preprocess, resolve_preprocess(vars(args), {}, classifier.preprocess)
    if preprocess == old:
        return classifier
    weights = classifier.model.state_dict()
    kwargs = classifier.kwargs | shape_arguments(preprocess, {"fixed_input_size": "img_size" in classifier.kwargs})
    model = models.build(classifier.name, kwargs, len(classifier.classes)).eval()
    classifier = replace(classifier, model=model, kwargs=kwargs, preprocess=preprocess, familiar=None)
    checkpoint.load_weights(classifier, foreign_weights.adapted(weights, model, old.img_size), args.weights)
    models.check_runs(classifier)
    return classifier


def from_architecture(name: str, args: Config, weights: dict | None, folder_classes: list[str] | None) -> Classifier:
    """Published weights, or the content of a file of bare ones. Neither brings class names of ours."""
    architecture, published, kwargs = published_config(name)
    preprocess = resolve_preprocess(vars(args), published)
    kwargs |= shape_arguments(preprocess, published) | args.model_kwargs
    model = models.make_copyable(models.build(name, kwargs, None, pretrained=weights is None), preprocess)
    by_timm = weights is not None and "arch" in weights  # its training script sorts classes in a way of its own
    weights = None if weights is None else foreign_weights.find(weights, model, args.weights)
    head = next(iter(models.head_parameters(model)), None)
    if head is None:
        raise UserError(f"{name} has no classification head. Train one: python train.py --model {name} --data DIR")
    count = len((weights or {}).get(head, model.get_parameter(head)))
    if count == 1:
        raise UserError(
            f"{args.weights} has one output, which may be a yes-or-no logit or an amount, and a classifier needs one "
            f"for each class. To fit such a head: train.py --model {name} --init-checkpoint {quoted(args.weights)}"
        )
    subset = infer_imagenet_subset({"num_classes": count})
    classes, descriptions = [str(number) for number in range(count)], None
    listed = read_class_map(args.class_map) if args.class_map else []
    if len(listed) == count and (weights is not None or not (subset or published.get("label_names"))):
        classes = listed
    elif weights is None and published.get("label_names"):
        classes = list(published["label_names"])
    elif weights is not None and (assumed := order_of_outputs(folder_classes or [], count, by_timm)):
        classes = assumed
        order = "timm's order" if by_timm else "sorted order"
        log(f"These weights name no classes: assuming the set's own, in {order}. --class-map FILE names them.")
    elif subset:
        info = ImageNetInfo(subset)
        classes = info.label_names()
        descriptions = [info.index_to_description(number, detailed=False) for number in range(count)]
        if weights is not None:
            log(f"These weights name no classes: assuming ImageNet's {count}. --class-map FILE names them.")
    elif listed or folder_classes:
        raise UserError(f"{args.weights} has {count} outputs but no names. List all {count} in a --class-map file.")
    else:
        log("These weights name no classes, so labels are numbers. --class-map FILE names them.")
    classifier = Classifier(model.eval(), architecture, kwargs, classes, preprocess, 1.0, descriptions)
    if weights is not None:
        classifier.model = models.make_copyable(models.build(name, kwargs, count).eval(), preprocess)
        checkpoint.load_weights(classifier, foreign_weights.adapted(weights, classifier.model), args.weights)
    if any(vars(args).get(key) for key in vars(preprocess)) or args.model_kwargs:
        models.check_runs(classifier)
    return classifier


def order_of_outputs(classes: list[str], outputs: int, by_timm: bool) -> list[str] | None:
    """timm sorts without letter case, and 2 before 10. Others differ on the second, so then there is no telling."""
    if len(classes) != outputs:
        return None
    if by_timm:
        return sorted(classes, key=natural_key)
    return classes if sorted(classes) == classes else None


def imagenet_ids(classes: list[str], classifier: Classifier) -> list[str]:
    """ImageNetV2 and others name their folders by ImageNet's class numbers, from 0."""
    are_numbers = all(name.isdecimal() and int(name) < len(classifier.classes) for name in classes)
    return [classifier.classes[int(name)] for name in classes] if classifier.descriptions and are_numbers else classes


def start_of(init_checkpoint: str | None) -> dict[str, Any]:
    """Its content. A run asks for that several times before its first step, and the file is read once."""
    file = checkpoint.file_of_model(Path(init_checkpoint or ""))
    return read_once(init_checkpoint, file_stamp(str(file))) if init_checkpoint else {}


@lru_cache(maxsize=1)
def read_once(location: str, _stamp: tuple[int, int]) -> dict[str, Any]:
    return checkpoint.read(location)


def starting_point(cfg: Config) -> tuple[str, dict[str, Any], Preprocess]:
    """(the model's name, the content of init_checkpoint, the preprocessing) of a new run."""
    start: dict[str, Any] = start_of(cfg.init_checkpoint)
    name, base = cfg.model, None
    if checkpoint.is_ours(start):
        base = Preprocess(**start["preprocess"])
    if start and cfg.model == DEFAULTS["model"]:
        if base:
            name = checkpoint.architecture_in(start, cfg.init_checkpoint)[0]
        elif checkpoint.is_hub_folder(cfg.init_checkpoint):
            name = hub_model(cfg.init_checkpoint)
    return name, start, resolve_preprocess(vars(cfg), published_config(name)[1], base)


def inherited_preprocess(cfg: Config) -> dict[str, Any]:
    """That of init_checkpoint, if it is one of ours."""
    start = start_of(cfg.init_checkpoint)
    return start["preprocess"] if checkpoint.is_ours(start) else {}


def check_start(cfg: Config, classes: list[str], holds_out: bool) -> None:
    """Say what init_checkpoint brings, and refuse it if the validation score could not be believed."""
    if not cfg.init_checkpoint:
        return
    start = start_of(cfg.init_checkpoint)
    known = start["classes"] if checkpoint.is_ours(start) else []
    if holds_out and set(known) & set(classes) and not checkpoint.trained_on_in(start).is_complete:
        raise UserError(
            f"{cfg.init_checkpoint} cannot tell which images it has trained on, as it stems from an early release or "
            f"from over {MOST_REMEMBERED:,} images. So none can be held out safely. Give images that it has not seen "
            "with --val-split, or train without a score: --val-fraction 0"
        )
    log(f"Starting from {cfg.init_checkpoint}" + (" with a new head" if needs_new_head(start, cfg, classes) else ""))
    lost = [name for name in known if name not in classes]
    if lost and (len(lost) < len(known) or len(classes) < len(lost)):  # and not simply another task
        log(
            f"Note: the new model will no longer know {abbreviate(lost)}, which {public_name(cfg.data)} lacks. To add "
            "images to a model, give its own data as --data and the new images with --amend."
        )


def needs_new_head(start: dict[str, Any], cfg: Config, classes: list[str]) -> bool:
    return start.get("classes") != classes or bool(start.get("thresholds")) != cfg.multi_label


def without_false_pretraining(cfg: Config) -> Config:
    """A model of the user's may ignore `pretrained`, and random weights must not get the rates of fine-tuning."""
    if not cfg.pretrained or cfg.init_checkpoint or not own_models.file_of(cfg.model):
        return cfg
    scratch = updated(cfg, pretrained=False)
    weights = (for_training(options, ["a", "b"])[0].model.state_dict().values() for options in (cfg, scratch))
    if not all(map(torch.equal, *weights)):
        return cfg
    if cfg.freeze_backbone or "pretrained" in chosen_by_user(cfg):
        raise UserError(f"{cfg.model} has the same weights with and without `pretrained`. Set --pretrained false.")
    log(f"{cfg.model} has the same weights with and without `pretrained`, so it trains as one from scratch")
    return scratch


def model_options(cfg: Config) -> dict[str, Any]:
    """The options that follow from the model, where the user gave none."""
    name, _, preprocess = starting_point(cfg)
    return {"model": name, "in_chans": len(preprocess.mean), **vars(preprocess)}


def for_training(cfg: Config, classes: list[str]) -> tuple[Classifier, bool]:
    """The model that a new run starts from, and whether it has trained features under an untrained head."""
    name, start, preprocess = starting_point(cfg)
    architecture, published, kwargs = published_config(name)
    is_ours = checkpoint.is_ours(start)
    inherited = checkpoint.architecture_in(start, cfg.init_checkpoint)[1] if is_ours else {}
    drops = {key: rate for key, rate in (("drop_rate", cfg.drop), ("drop_path_rate", cfg.drop_path)) if rate}
    if is_ours and start["model_name"] == architecture:
        kwargs = {}  # as that model was built, whatever the default is now
    kwargs |= {key: value for key, value in inherited.items() if key not in ("drop_rate", "drop_path_rate")}
    kwargs |= shape_arguments(preprocess, published) | drops | cfg.model_kwargs
    seed_all(cfg.seed)
    model = models.build(name, kwargs, len(classes), pretrained=cfg.pretrained and not start)
    stored = {key: value for key, value in kwargs.items() if key not in checkpoint.FETCHING}
    classifier = Classifier(model, architecture, stored, classes, preprocess)
    classifier.thresholds = [0.5] * len(classes) if cfg.multi_label else None
    classifier.trained_on = checkpoint.trained_on_in(start)
    new_head = needs_new_head(start, cfg, classes)
    if start:
        weights = start["model"] if is_ours else foreign_weights.find(start, model, cfg.init_checkpoint)
        head = models.head_parameters(model) if new_head else {}
        weights = foreign_weights.adapted(weights | head, model, start["preprocess"]["img_size"] if is_ours else None)
        checkpoint.load_weights(classifier, weights | head, cfg.init_checkpoint)
    models.check_runs(classifier)
    was_frozen = is_ours and ("pile" in start or start.get("config", {}).get("freeze_backbone"))
    is_refitted = was_frozen and cfg.freeze_backbone  # such a model has learnt all that it knows in its head fit
    return classifier, bool((new_head or is_refitted) and (start or cfg.pretrained))


def refuse_other_models(classifier: Classifier) -> None:
    """Call this on every rank. Weights that were drawn at random may differ in rounding, so sums are compared."""
    if WORLD_SIZE == 1:
        return
    if classifier.is_exported:
        weights = ranks.digest_of([Path(classifier.model.path).read_bytes()])  # type: ignore[arg-type]
    else:
        sizes = [float(weight.detach().double().abs().sum()) for weight in classifier.model.parameters()]
        first = ranks.on_rank_0(lambda: sizes)
        weights = "one set" if len(first) == len(sizes) and np.allclose(sizes, first, rtol=1e-6, atol=0) else "another"
    about = {"model": classifier.name, "classes": classifier.classes, "weights": weights}
    ranks.refuse_differences(about | vars(classifier.preprocess) | {"temperature": classifier.temperature})


def prepare(classifier: Classifier, args: Config, script: str) -> tuple[Classifier, inference.Settings]:
    """Start the process for evaluate.py or predict.py, as their flags ask."""
    device = runtime.start("cpu" if classifier.is_exported else args.device)
    ranks.refuse_other_options(args)
    refuse_other_models(classifier)
    settings = inference.default_settings(classifier, device, args.batch_size)
    settings.flip, settings.dtype = args.flip, runtime.shared_amp_dtype(args.amp, device)
    ranks.refuse_differences({"batch_size": settings.batch_size})  # it decides each rank's share
    if args.workers is not None:
        settings.threads = max(1, args.workers)
    if args.profile:
        settings.profile = script
        announce(script, settings.batch_size, settings.threads, device, amp=bool(settings.dtype))
    return models.optimized(classifier, device), settings


# A model whose answers are merged as --amend merges a set's classes, so that it is judged on the same question.


class Merged(nn.Module):
    """A merged class gets the sum of its parts' probabilities."""

    def __init__(self, classifier: Classifier, members: list[list[int]]) -> None:
        super().__init__()
        self.model, self.members, self.temperature = classifier.model, members, classifier.temperature
        self.takes_pixels = classifier.is_exported

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        scaled = self.model(inputs) / self.temperature
        return torch.stack([scaled[:, labels].logsumexp(1) for labels in self.members], 1) * self.temperature


def with_merged_classes(classifier: Classifier, merged: dict[str, str], remaining: list[str]) -> Classifier:
    """`merged` gives the new name of each class that has one, and `remaining` are the set's classes after that."""
    new_names = {loosely(old): new for old, new in merged.items()}
    members: dict[str, list[int]] = defaultdict(list)
    spelling = {loosely(name): name for name in classifier.classes}
    for label, name in enumerate(classifier.classes):
        new_name = new_names.get(loosely(name))
        members[spelling.get(loosely(new_name), new_name) if new_name else name].append(label)
    if list(members) == classifier.classes:
        return classifier
    if partly := [name for name in remaining if name in classifier.classes and name not in members]:
        raise UserError(
            f"--amend merges {abbreviate(partly)} but for some images, and a model's answers can only be merged for "
            "all. Relabel the images one by one, in place of the class."
        )
    if classifier.set_thresholds:
        raise UserError(
            "--amend merges classes, and this file's threshold was chosen before that. Score the checkpoint."
        )
    if classifier.multi_label:
        raise UserError("--amend merges labels that this model gives apart, each by its own threshold. Train it again.")
    log(f"The model's answers are merged as the labels are. Its classes are now {abbreviate(members)}.")
    model = Merged(classifier, list(members.values()))
    return replace(classifier, model=model, classes=list(members), descriptions=None, trained_with={})
