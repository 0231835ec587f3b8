"""What a user names as a model, to a Classifier: for inference, and as the start of a training run."""

import os
from dataclasses import replace
from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset

import checkpoint
import models
import onnx_model
from config import DEFAULTS, Config
from errors import UserError, suggestion
from models import Classifier
from preprocess import Preprocess
from runtime import log, seed_all
from sources import read_class_map


def for_inference(args: Config, folder_classes: list[str] | None = None) -> Classifier:
    """`args.weights` is a checkpoint, a run folder, an ONNX file, a state dict or a pretrained timm model's name."""
    given, location = vars(args), args.weights
    if not os.path.exists(location):
        if not timm.is_model(location) and not location.startswith("hf-hub:"):
            hint = suggestion(location, timm.list_pretrained()) if os.sep not in location else ""
            raise UserError(f"'{location}' is not a file, a run folder or the name of a timm model.{hint}")
        classifier = from_architecture(location, args, None, folder_classes)
    elif location.lower().endswith(".onnx"):
        classifier = onnx_model.load(location)
    elif checkpoint.is_ours(content := checkpoint.read(location)):
        classifier = checkpoint.restore(content, location)
        classifier.trained_with = content.get("config", {})
    elif args.model:
        return from_architecture(args.model, args, checkpoint.weights_in(content), folder_classes)
    else:
        raise UserError(
            f"{location} holds weights alone. Name their architecture with --model, such as --model resnet50."
        )
    if args.model and args.model.split(".")[0] != classifier.name.split(".")[0]:
        raise UserError(f"{location} is a {classifier.name}, not a {args.model}. Drop --model.")
    if os.path.exists(location) and args.model_kwargs:
        raise UserError(f"{location} carries its own model arguments. Drop --model-kwargs.")
    if args.class_map and folder_classes is None and read_class_map(args.class_map) != classifier.classes:
        raise UserError(f"{location} carries its own class names. Drop --class-map.")
    preprocess = models.resolve_preprocess(given, {}, classifier.preprocess)
    if preprocess != classifier.preprocess:
        if isinstance(classifier.model, onnx_model.OnnxModel):
            raise UserError(f"the preprocessing of {location} is fixed. Export it again with these options.")
        classifier = replace(classifier, preprocess=preprocess)
        models.check_runs(classifier)
    return classifier


def from_architecture(name: str, args: Config, weights: dict | None, folder_classes: list[str] | None) -> Classifier:
    """Published or bare weights, which bring no class names of ours."""
    architecture, published, kwargs = models.published_config(name)
    preprocess = models.resolve_preprocess(vars(args), published)
    kwargs |= models.shape_arguments(preprocess, published) | args.model_kwargs
    model = models.build(name, kwargs, None, pretrained=weights is None)
    head = next(iter(models.head_parameters(model)), None)
    if head is None:
        raise UserError(f"{name} has no classification head. Train one: python train.py --model {name} --data DIR")
    count = len((weights or {}).get(head, model.get_parameter(head)))
    subset = infer_imagenet_subset({"num_classes": count})
    classes, descriptions = [str(number) for number in range(count)], None
    listed = read_class_map(args.class_map) if args.class_map else []
    if len(listed) == count and (weights is not None or not subset):
        classes = listed
    elif weights is None and published.get("label_names"):
        classes = list(published["label_names"])
    elif (
        folder_classes
        and weights is not None
        and len(folder_classes) == count
        and sorted(folder_classes) == folder_classes
    ):
        classes = folder_classes
        log("These weights name no classes: assuming the set's own, in sorted order. --class-map FILE names them.")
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
        classifier.model = models.build(name, kwargs, count).eval()
        checkpoint.load_weights(classifier, weights, args.weights)
    if any(vars(args).get(key) for key in vars(preprocess)) or args.model_kwargs:
        models.check_runs(classifier)
    return classifier


def for_training(cfg: Config, classes: list[str]) -> tuple[Classifier, bool]:
    """The model that a new run starts from, and whether it has trained features under an untrained head."""
    start: dict[str, Any] = checkpoint.read(cfg.init_checkpoint) if cfg.init_checkpoint else {}
    inherited: dict[str, Any] = {}
    base = None
    if checkpoint.is_ours(start):
        name, inherited = checkpoint.architecture_in(start, cfg.init_checkpoint)
        base = Preprocess(**start["preprocess"])
        if cfg.model == DEFAULTS["model"]:
            cfg.model = name
    architecture, published, kwargs = models.published_config(cfg.model)
    preprocess = models.resolve_preprocess(vars(cfg), published, base)
    drops = {key: rate for key, rate in (("drop_rate", cfg.drop), ("drop_path_rate", cfg.drop_path)) if rate}
    kwargs |= {key: value for key, value in inherited.items() if key not in ("drop_rate", "drop_path_rate")}
    kwargs |= models.shape_arguments(preprocess, published) | drops | cfg.model_kwargs
    seed_all(cfg.seed)
    model = models.build(cfg.model, kwargs, len(classes), pretrained=cfg.pretrained and not start)
    stored = {key: value for key, value in kwargs.items() if key not in checkpoint.FETCHING}
    classifier = Classifier(model, architecture, stored, classes, preprocess)
    new_head = start.get("classes") != classes
    if start:
        head = models.head_parameters(model) if new_head else {}
        checkpoint.load_weights(classifier, checkpoint.weights_in(start) | head, cfg.init_checkpoint)
        log(f"Starting from {cfg.init_checkpoint}" + (" with a new head" if new_head else ""))
    models.check_runs(classifier)
    return classifier, new_head and bool(start or cfg.pretrained)
