"""Options as command-line flags, and the flags that the scripts share. Never imports torch."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from plainfit.errors import UserError, abbreviate, suggestion
from plainfit.names import folded
from plainfit.options import rules
from plainfit.options.options import DEFAULT_TEXT, DEFAULTS, OPTIONS, Config, Stage, convert, from_python, keys_of
from plainfit.options.rules import EXPONENT_FORM, Rule

MODEL_OPTIONS = ["model_kwargs", "class_map", *keys_of(Stage.PREPROCESSING)]
SOURCE_OPTIONS = [key for key in keys_of(Stage.READING) if key != "class_map"] + [
    "multi_label",
    "data_download",
    "cache_dir",
]


def model_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("weights", metavar="MODEL", help="checkpoint, run folder, .onnx file or pretrained timm model")
    group = parser.add_argument_group("the model (a checkpoint carries all of these)")
    group.add_argument("--model", metavar="NAME", help="the timm architecture of a bare state dict")
    add_flags(group, MODEL_OPTIONS)
    add_extra_import(parser)
    return parser


def add_extra_import(parser: argparse.ArgumentParser) -> None:
    def whole_path(name: str) -> str:
        return os.path.abspath(rules.path(name))

    about = "Python files that register models of your own"
    parser.add_argument(
        "--extra-import", metavar="FILE", nargs="+", action="extend", default=[], type=whole_path, help=about
    )


def add_threshold(parser: argparse.ArgumentParser) -> None:
    about = "answer CLASS exactly where its probability reaches P; evaluate.py --target-recall finds P"
    kind = class_and_number(rules.share)
    parser.add_argument("--threshold", metavar="CLASS=P", type=kind, action="append", default=[], help=about)


def add_inference_flags(parser: argparse.ArgumentParser) -> None:
    switch = {"type": as_argument(rules.boolean), "nargs": "?", "const": True, "default": False, "metavar": "true"}
    group = parser.add_argument_group("inference")
    group.add_argument("--flip", **switch, help="average each image with its mirror image")  # type: ignore[arg-type]
    group.add_argument("--profile", **switch, help="write PROFILE lines to stderr")  # type: ignore[arg-type]
    group.add_argument("--batch-size", type=as_argument(rules.count), help="default: 8 on a CPU, 64 on a GPU")
    group.add_argument("--workers", type=as_argument(OPTIONS["workers"].rule), help="threads; default: one a core")
    group.add_argument("--device", default="auto", help="auto, cpu, mps, cuda or cuda:N")
    amp_help = "mixed precision: true, bf16 or fp16 is quicker, but can change a close call; default: false"
    group.add_argument(
        "--amp", type=as_argument(OPTIONS["amp"].rule), nargs="?", const=True, default=False, help=amp_help
    )


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> Config:
    """The parser's own arguments, with those from default.yaml checked and filled in."""
    args = parser.parse_args(with_dashes(argv))
    shared = [*MODEL_OPTIONS, *SOURCE_OPTIONS]
    defaults = {key: DEFAULTS[key] for key in [*shared, "cache"]}
    return Config(**vars(args) | defaults | given_flags(args, [key for key in shared if key in args]))


def class_and_number(rule: rules.Rule) -> rules.Rule:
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
        raise UserError(
            f"the model has no class '{name}'. Its classes are {abbreviate(classes)}.{suggestion(name, classes)}"
        )
    return classes.index(name) if name in classes else spelt_alike[0]


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def with_dashes(argv: Sequence[str] | None) -> list[str]:
    """The command line, with --batch_size read as --batch-size."""
    words = [
        re.sub(r"^--([\w-]+)", lambda name: flag(name[1]), word) for word in (sys.argv[1:] if argv is None else argv)
    ]
    # argparse would take -1e-3 for a flag, but not with a space in front.
    return [" " + word if word.startswith("-") and EXPONENT_FORM.match(word) else word for word in words]


def as_argument(rule: Any) -> Rule:
    """A rule as an argparse `type`, for the scripts that have no config file."""

    def convert(raw: str) -> Any:
        try:
            return rule(raw)
        except ValueError as wanted:
            raise argparse.ArgumentTypeError(f"must be {wanted}, not {raw!r}") from None

    return convert


def add_flags(parser: Any, keys: Sequence[str]) -> None:
    """Declare options of default.yaml as flags, with its comments as help. `given_flags` reads them."""
    for key in keys:
        line = re.search(rf"^ +{key}: *(?P<default>.*?)(?: +# *(?P<comment>.*))?$", DEFAULT_TEXT, re.MULTILINE)
        about = f"{line['comment'] or ''} [{line['default']}]" if line else ""
        adds_up = OPTIONS[key].adds_up or (isinstance(DEFAULTS[key], list) and not OPTIONS[key].rule)
        action = "extend" if adds_up else "store"
        parser.add_argument(flag(key), nargs="*", action=action, metavar="V", help=about.replace("%", "%%"))


def flag_value(key: str, words: list[str]) -> Any:
    """The words after a flag, in the form that a file would give."""
    if not words and isinstance(DEFAULTS[key], bool):
        return "true"  # a bare --ema
    if not words:
        raise UserError(f"{flag(key)} needs a value")
    if isinstance(DEFAULTS[key], dict) or OPTIONS[key].adds_up:  # there, brackets and commas have a meaning
        return words
    return words[0] if len(words) == 1 else [word.strip("[], ") for word in words]


def given_flags(args: argparse.Namespace, keys: Sequence[str]) -> dict[str, Any]:
    words = {key: getattr(args, key) for key in keys if getattr(args, key) is not None}
    return {key: convert(key, flag_value(key, words[key]), flag(key)) for key in words}


def of_load(weights: str | os.PathLike, options: dict[str, Any]) -> Config:
    """The arguments of `plainfit.load`, checked like flags."""
    given: dict[str, Any] = {key: DEFAULTS[key] for key in MODEL_OPTIONS}
    given |= {"model": None, "threshold": {}, "extra_import": []}
    if unknown := options.keys() - given.keys():
        raise TypeError(f"load() takes no {', '.join(unknown)}. Its options are {', '.join(given)}.")
    given |= {key: value for key, value in options.items() if value is not None}
    given |= {key: from_python(key, given[key]) for key in options.keys() & DEFAULTS.keys() if given[key] is not None}
    files = given["extra_import"]
    try:
        thresholds = [(str(name), rules.share(value)) for name, value in given["threshold"].items()]
    except (AttributeError, ValueError):
        raise UserError("threshold must be a dict of class names and numbers from 0 to 1") from None
    own = {"threshold": thresholds, "extra_import": [files] if isinstance(files, str | os.PathLike) else files}
    return Config(weights=os.fspath(weights), **given | own)
