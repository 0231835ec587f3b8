"""The command-line options that evaluate.py, predict.py and export.py share. Never imports torch."""

import argparse
from collections.abc import Sequence

import config
from config import Config, as_argument
from errors import UserError, some, suggestion
from folders import folded

MODEL_OPTIONS = ["model_kwargs", "class_map", "img_size", "in_chans", "mean", "std", "crop_pct", "crop_mode"]
MODEL_OPTIONS += ["interpolation", "pixel_range"]
SOURCE_OPTIONS = ["path_column", "label_column", "image_dir", "data_root", "data_download", "cache_dir"]
SOURCE_OPTIONS += ["label_pattern", "multi_label", "exclude", "amend"]


def model_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("weights", metavar="MODEL", help="checkpoint, run folder, .onnx file or pretrained timm model")
    group = parser.add_argument_group("the model (a checkpoint carries all of these)")
    group.add_argument("--model", metavar="NAME", help="the timm architecture of a bare state dict")
    config.add_flags(group, MODEL_OPTIONS)
    return parser


def add_inference_flags(parser: argparse.ArgumentParser) -> None:
    switch = {"type": as_argument(config.boolean), "nargs": "?", "const": True, "default": False, "metavar": "true"}
    group = parser.add_argument_group("inference")
    group.add_argument("--flip", **switch, help="average each image with its mirror image")  # type: ignore[arg-type]
    group.add_argument("--profile", **switch, help="write PROFILE lines to stderr")  # type: ignore[arg-type]
    group.add_argument("--batch-size", type=as_argument(config.count), help="default: 8 on a CPU, 64 on a GPU")
    group.add_argument("--workers", type=as_argument(config.RULES["workers"]), help="threads; default: one a core")
    group.add_argument("--device", default="auto", help="auto, cpu, mps, cuda or cuda:N")
    amp_help = "mixed precision: true, bf16 or fp16 is quicker, but can change a close call; default: false"
    group.add_argument(
        "--amp", type=as_argument(config.RULES["amp"]), nargs="?", const=True, default=False, help=amp_help
    )


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> Config:
    """The parser's own arguments, with those from default.yaml checked and filled in."""
    args = parser.parse_args(config.with_dashes(argv))
    shared = [*MODEL_OPTIONS, *SOURCE_OPTIONS]
    defaults = {key: config.DEFAULTS[key] for key in [*shared, "cache", "group_column", "group_pattern"]}
    return Config(**vars(args) | defaults | config.given_flags(args, [key for key in shared if key in args]))


def class_and_number(rule: config.Rule) -> config.Rule:
    """An argparse `type` for CLASS=NUMBER."""

    def convert(raw: str) -> tuple[str, float]:
        name, _, number = raw.rpartition("=")
        if not name:
            raise ValueError("a class, an equals sign and a number")
        return name, rule(number)

    return as_argument(convert)


def class_number(name: str, classes: list[str]) -> int:
    spelt_alike = [number for number, known in enumerate(classes) if folded(known) == folded(name)]
    if name not in classes and len(spelt_alike) != 1:
        raise UserError(f"the model has no class '{name}'. Its classes are {some(classes)}.{suggestion(name, classes)}")
    return classes.index(name) if name in classes else spelt_alike[0]
