"""Merge and check options: default.yaml, imported files, the user's file, flags. Never imports torch.

To add an option, give it a line in default.yaml. Its default decides its type, unless it has a rule below.
"""

import argparse
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import yaml

from errors import UserError, read_text, suggestion

Rule = Callable[[Any], Any]  # text, or a list or mapping of texts, to a value; raises ValueError with what it wants
EXPONENT_FORM = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")  # 1e-3, which PyYAML would take for text


class Config(SimpleNamespace):
    """Options as attributes. `typed`, which is no option, names those that came from a flag or the user's file."""

    __slots__ = ("typed",)
    typed: set[str]


class ValueLoader(yaml.SafeLoader):
    pass


ValueLoader.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT_FORM, list("-+.0123456789"))
DEFAULT_TEXT = read_text(Path(__file__).with_name("default.yaml"))
SECTIONS = {name: keys for name, keys in yaml.load(DEFAULT_TEXT, ValueLoader).items() if keys}
DEFAULTS = {key: value for keys in SECTIONS.values() for key, value in keys.items()}
HEADINGS = {name.lower(): name for name in [*SECTIONS, "ImportConfig", "ExtraPath", "ExtraEnv"]}
TRUTH = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)
READING_RULES = 4  # the version of the rules that find a set's parts and labels; a run keeps its own
OPEN_LISTS = ("exclude", "amend")  # of any length, so such a flag given twice adds up
NO_RESUME = (
    "there is no option resume, because the same command resumes a run by itself. Drop it, and name the run's folder "
    "with --output-dir. To start a new run from a model, use --init-checkpoint."
)
NULLS = ("", "~", "null", "none")


def number(kind: type, low: float = 0, high: float = math.inf, above: bool = False) -> Rule:
    """`above` excludes `low` itself."""
    wanted = "a whole number" if kind is int else "a number"
    wanted += f" {'above' if above else 'of at least'} {low}" if low > -math.inf else ""
    wanted += f" and at most {high}" if high < math.inf else ""

    def convert(raw: Any) -> Any:
        try:
            value = float(raw)
        except (TypeError, ValueError):
            raise ValueError(wanted) from None
        if not math.isfinite(value) or not low <= value <= high or (above and value == low) or kind(value) != value:
            raise ValueError(wanted)
        return kind(value)

    return convert


def numbers(each: Rule, *lengths: int, rising: bool = False) -> Rule:
    def convert(raw: Any) -> list:
        parts = raw if isinstance(raw, list) else re.split(r"[\s,x]+", str(raw).strip("[]() "))
        values = [each(part) for part in parts]
        if len(values) not in lengths or (rising and values != sorted(values)):
            raise ValueError(" or ".join(map(str, lengths)) + " numbers" + (", the smaller first" if rising else ""))
        return values

    return convert


def choice(*words: str | bool, **synonyms: str) -> Rule:
    def convert(raw: Any) -> str | bool:
        word = str(raw).strip().lower()
        value = TRUTH.get(word, synonyms.get(word, word))
        if value not in words:
            raise ValueError("one of " + ", ".join(str(word).lower() for word in words))
        return value

    return convert


def text(raw: Any) -> str:
    if not isinstance(raw, str) or not raw:
        raise ValueError("one piece of text (put it in single quotes if it has spaces or brackets)")
    if re.search(r"[\x00-\x1f\x85\xa0\u2028\u2029]", raw):
        raise ValueError("text without escapes (put a Windows path in single quotes, not double ones)")
    return raw


def path(raw: Any) -> str:
    name = os.path.expanduser(text(raw))
    return name if os.sep == "\\" or os.path.exists(name) else name.replace("\\", "/")


def pattern(raw: Any) -> str:
    with suppress(re.error):
        if re.compile(text(raw)).groups:
            return raw
    raise ValueError(r"a regular expression with a group in brackets, such as '^([a-z]+)_\d+'")


def fold_number(raw: Any) -> int | str:
    with suppress(ValueError):
        return "all" if str(raw).strip().lower() == "all" else count(raw)
    raise ValueError("a whole number of at least 1, or all")


def several(each: Rule) -> Rule:
    return lambda raw: [each(item) for item in (raw if isinstance(raw, list) else [raw])]


def as_yaml_reads(raw: Any) -> Any:
    """For values of unknown type: a number, true, false or null where it looks like one, and otherwise the text."""
    if isinstance(raw, dict):
        return {key: as_yaml_reads(item) for key, item in raw.items()}
    if isinstance(raw, list):
        return [as_yaml_reads(item) for item in raw]
    with suppress(yaml.YAMLError, ValueError):
        value = None if raw == "None" else yaml.load(raw, ValueLoader)
        if isinstance(value, bool | int | float | None) or raw.startswith("["):
            return value
    return raw


def pairs_as_yaml(pairs: str) -> str:
    """'depth=2 widths=(1,2)' becomes '{depth: 2, widths: [1,2]}'."""
    name_and_equals = r"[\s,]*(\w+)="
    mapping = re.sub(name_and_equals, r", \1: ", pairs).lstrip(", ")
    mapping = mapping.replace("(", "[").replace(")", "]")
    return mapping if mapping.startswith("{") else "{" + mapping + "}"


def keywords(raw: Any) -> dict:
    """Arguments for someone else's function."""
    with suppress(yaml.YAMLError):
        if not isinstance(raw, dict):
            raw = yaml.load(pairs_as_yaml(" ".join(raw) if isinstance(raw, list) else raw), yaml.BaseLoader)
        if "" not in raw.values():
            return as_yaml_reads(raw)
    raise ValueError("a mapping, or name=value pairs")


boolean = choice(True, False)
count = number(int, 1)
share = number(float, 0, 1)
positive = number(float, above=True)
positive_share = number(float, 0, 1, above=True)
image_size = numbers(number(int, 1, 8192), 1, 2)
crop_mode = choice("center", "squash", "pad", centre="center", border="pad")

RULES: dict[str, Rule] = {
    **dict.fromkeys(["output_dir", "preview", "class_map", "image_dir", "data_root", "cache_dir"], path),
    **dict.fromkeys(["data", "train_split", "val_split", "test_path", "init_checkpoint"], path),
    **dict.fromkeys(["epochs", "batch_size", "validation_batch_size", "grad_accum_steps", "log_interval"], count),
    **dict.fromkeys(["hflip", "vflip", "reprob", "mixup_prob", "mixup_switch_prob", "bce_target_thresh"], share),
    **dict.fromkeys(["smoothing", "drop", "drop_path", "momentum", "ema_decay"], number(float, 0, 0.999999)),
    **dict.fromkeys(["lr", "clip_grad", "decay_epochs", "checkpoint_minutes", "head_penalty"], positive),
    **dict.fromkeys(["crop_pct", "layer_decay", "decay_rate"], positive_share),
    **dict.fromkeys(["cache", "freeze_bn_stats"], choice("auto", True, False)),
    **dict.fromkeys(["checkpoint_freq", "translate", "aug_repeats", "aug_splits", "epoch_repeats"], number(int)),
    **dict.fromkeys(["head_fit_images", "patience"], number(int)),
    **dict.fromkeys(["color_jitter", "mixup", "cutmix", "weight_decay", "warmup_epochs", "min_lr"], number(float)),
    "folds": number(int, 0, 100),
    "fold": fold_number,
    "seed": number(int, 0, 2**32 - 1),
    "amp": choice("auto", True, False, "bf16", "fp16", bfloat16="bf16", float16="fp16"),
    "trace_steps": numbers(count, 2, rising=True),
    "val_fraction": number(float, 0, 0.9),
    "workers": number(int, 0, 512),
    "decode_scale": number(float, 1),
    "img_size": image_size,
    "in_chans": number(int, 1, 3),
    "mean": numbers(share, 1, 3),
    "std": numbers(positive_share, 1, 3),
    "crop_mode": crop_mode,
    "pixel_range": numbers(number(float, -math.inf), 2, rising=True),
    "exclude": several(text),
    "amend": several(path),
    **dict.fromkeys(["label_pattern", "group_pattern"], pattern),
    **dict.fromkeys(["path_column", "label_column", "group_column", "aa"], text),
    "interpolation": choice("nearest", "bilinear", "bicubic"),
    "scale": numbers(positive_share, 2, rising=True),
    "ratio": numbers(positive, 2, rising=True),
    "train_interpolation": choice("nearest", "bilinear", "bicubic", "random"),
    "remode": choice("const", "rand", "pixel"),
    "recount": count,
    "cutmix_minmax": numbers(positive_share, 2, rising=True),
    "mixup_mode": choice("batch", "pair", "elem"),
    "balance": choice("none", "weights", "sampling"),
    "lr_scaling": choice("none", "linear", "sqrt"),
    "sched": choice("cosine", "step", "constant"),
    "eval_metric": choice("top1", "balanced_accuracy", "macro_f1", "loss", "steady_loss", "map", "micro_f1"),
}
RULE_OF_TYPE: dict[type, Rule] = {
    bool: boolean,
    int: number(int, -math.inf),
    float: number(float, -math.inf),
    str: text,
    dict: keywords,
}


# For these, null means "choose for me". For the others it is a value like any other, and means "off".
CHOSEN_IF_NULL = {"lr", "img_size", "in_chans", "mean", "std", "crop_pct", "crop_mode", "interpolation", "pixel_range"}


def rule_like(default: Any) -> Rule:
    """For an option without a rule. A list may have any length, and its items are like the default's first."""
    if not isinstance(default, list):
        return RULE_OF_TYPE.get(type(default), as_yaml_reads)
    each = several(rule_like(default[0] if default else None))
    return lambda raw: each(raw if isinstance(raw, list) else re.findall(r"[^\s,\[\]]+", str(raw)))


def convert(key: str, raw: Any, where: str) -> Any:
    if key == "resume":
        raise UserError(f"{where}: {NO_RESUME}")
    if key not in DEFAULTS:
        raise UserError(f"{where}: unknown option '{key}'.{suggestion(key, [*DEFAULTS, *HEADINGS.values()])}")
    if DEFAULTS[key] is None and str(raw).lower() in NULLS:
        return None
    try:
        return (RULES.get(key) or rule_like(DEFAULTS[key]))(raw)
    except ValueError as wanted:
        raise UserError(f"{where}: {key} must be {wanted}, not {raw!r}") from None


def from_python(key: str, value: Any) -> Any:
    """An option that a program gives as an argument, checked like a flag."""
    if isinstance(value, dict) or value is None:
        return value
    return convert(key, list(map(str, value)) if isinstance(value, list | tuple) else str(value), key)


def entries(node: yaml.Node | None, file: Path) -> Iterator[tuple[str, yaml.Node, str]]:
    """(key, value, place) for a YAML mapping. Nodes keep line numbers, and leave `no` and `1e-3` as typed."""
    if node is None or (isinstance(node, yaml.ScalarNode) and node.value.lower() in NULLS):
        return
    if not isinstance(node, yaml.MappingNode):
        raise UserError(f"{file}, line {node.start_mark.line + 1}: expected lines of the form 'key: value'")
    seen = set()
    for key_node, value in node.value:
        key, where = str(key_node.value), f"{file}, line {key_node.start_mark.line + 1}"
        if key in seen:
            raise UserError(f"{where}: '{key}' is given twice; keep one")
        seen.add(key)
        yield key, value, where


def plain(node: yaml.Node, file: Path) -> Any:
    if isinstance(node, yaml.MappingNode):
        return {key: plain(value, file) for key, value, _ in entries(node, file)}
    return [plain(item, file) for item in node.value] if isinstance(node, yaml.SequenceNode) else node.value


def environment(node: yaml.Node, file: Path) -> dict[str, str]:
    variables = {}
    for name, value_node, where in entries(node, file):
        value = plain(value_node, file)
        has_no_value = value_node.start_mark.index == value_node.end_mark.index
        if isinstance(value, dict) or (has_no_value and getattr(node, "flow_style", False)):
            raise UserError(
                f"{where}: '{name}' needs one value. In braces a comma ends a value: quote it, as in '0,1'."
            )
        variables[name] = ",".join(map(str, value)) if isinstance(value, list) else value
    return variables


def read_file(file: Path, parents: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The options of one YAML file, over those of the files that it imports."""
    if file.resolve() in parents:
        raise UserError(f"{file} imports itself through ImportConfig")
    try:
        root = yaml.compose(read_text(file).expandtabs(4), yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = f", line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else f": {error}"
        raise UserError(f"{file}{problem}. Write 'key: value', with Windows paths in single quotes.") from None
    layers: list[dict[str, Any]] = []
    own: dict[str, Any] = {}
    for name, node, where in entries(root, file):
        heading = HEADINGS.get(name.lower())
        if heading == "ImportConfig":
            for section, target, place in entries(node, file):
                if HEADINGS.get(section.lower()) not in SECTIONS:
                    raise UserError(f"{place}: unknown section '{section}'.{suggestion(section, SECTIONS)}")
                layers.append(read_file(file.parent / path(str(target.value)), (*parents, file.resolve())))
        elif heading == "ExtraPath":
            folders = plain(node, file)
            folders = folders.values() if isinstance(folders, dict) else folders
            folders = [folders] if isinstance(folders, str) else folders
            own[heading] = [os.path.abspath(file.parent / str(name)) for name in folders if name not in NULLS]
        elif heading == "ExtraEnv":
            own[heading] = environment(node, file)
        else:
            for typed_key, value, place in entries(node, file) if heading else [(name, node, where)]:
                key = typed_key.lower().replace("-", "_")
                if key in own:
                    raise UserError(f"{place}: '{key}' is given twice; keep one")
                own[key] = convert(key, plain(value, file), place)
    return merge(*layers, own)


def merge(*layers: dict[str, Any]) -> dict[str, Any]:
    merged = {key: value for layer in layers for key, value in layer.items()}
    merged["ExtraPath"] = [folder for layer in layers for folder in layer.get("ExtraPath", [])]
    merged["ExtraEnv"] = {name: value for layer in layers for name, value in layer.get("ExtraEnv", {}).items()}
    return merged


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def with_dashes(argv: Sequence[str] | None) -> list[str]:
    """The command line, with --batch_size read as --batch-size."""
    words = [
        re.sub(r"^--([\w-]+)", lambda name: flag(name[1]), word) for word in (sys.argv[1:] if argv is None else argv)
    ]
    # argparse would take -1e-3 for a flag, but not with a space in front.
    return [" " + word if word.startswith("-") and EXPONENT_FORM.match(word) else word for word in words]


def as_argument(rule: Rule) -> Rule:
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
        adds_up = key in OPEN_LISTS or (isinstance(DEFAULTS[key], list) and key not in RULES)
        action = "extend" if adds_up else "store"
        parser.add_argument(flag(key), nargs="*", action=action, metavar="V", help=about.replace("%", "%%"))


def flag_value(key: str, words: list[str]) -> Any:
    """The words after a flag, in the form that a file would give."""
    if not words and isinstance(DEFAULTS[key], bool):
        return "true"  # a bare --ema
    if not words:
        raise UserError(f"{flag(key)} needs a value")
    if isinstance(DEFAULTS[key], dict) or key in OPEN_LISTS:  # there, brackets and commas have a meaning
        return words
    return words[0] if len(words) == 1 else [word.strip("[], ") for word in words]


def given_flags(args: argparse.Namespace, keys: Sequence[str]) -> dict[str, Any]:
    words = {key: getattr(args, key) for key in keys if getattr(args, key) is not None}
    return {key: convert(key, flag_value(key, words[key]), flag(key)) for key in words}


def parse(argv: Sequence[str] | None = None, description: str | None = None) -> Config:
    """The checked options of a train.py command line."""
    parser = argparse.ArgumentParser(
        usage="%(prog)s [--config FILE] [--option VALUE ...]",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE", help="YAML file with the options that differ from default.yaml")
    for section, keys in SECTIONS.items():
        add_flags(parser.add_argument_group(section), keys)
    args, unknown = parser.parse_known_args(with_dashes(argv))
    if any(word.split("=")[0] == "--resume" for word in unknown):
        raise UserError(NO_RESUME)
    if unknown:
        hint = suggestion(unknown[0].split("=")[0], map(flag, DEFAULTS)) if unknown[0].startswith("-") else ""
        raise UserError(f"unknown option '{unknown[0]}'.{hint or ' --help lists the options; data goes after --data.'}")
    from_file = read_file(Path(args.config)) if args.config else {}
    from_flags = given_flags(args, list(DEFAULTS))
    cfg = Config(**merge(DEFAULTS, from_file, from_flags))
    cfg.typed = {*from_file, *from_flags}
    check_combinations(cfg)
    if cfg.output_dir is None:
        name = Path(os.path.abspath(cfg.data))
        cfg.output_dir = os.path.join("runs", re.sub(r"[^\w.-]+", "_", name.name if name.is_dir() else name.stem))
        cfg.output_dir += f"_fold{cfg.fold}" if cfg.folds and cfg.fold != "all" else ""
    for key in (key for key, rule in RULES.items() if rule is path and key in changed(cfg)):
        name = getattr(cfg, key)
        inside_data = key.endswith("_split") and os.path.exists(os.path.join(cfg.data, name))
        if key != "output_dir" and not inside_data and os.path.exists(os.path.dirname(name) if "{" in name else name):
            setattr(cfg, key, os.path.abspath(name))  # so that config.yaml works from any folder
    cfg.amend = [os.path.abspath(entry) for entry in cfg.amend]
    cfg.exclude = [os.path.abspath(entry) if is_list_file(entry) else entry for entry in cfg.exclude]
    return cfg


def is_list_file(name: str) -> bool:
    return name.lower().endswith((".csv", ".tsv", ".txt", ".jsonl")) and os.path.isfile(name)


def input_files(cfg: Config) -> set[Path]:
    """The files that a command's options give it to read."""
    given = [value for key, value in vars(cfg).items() if key not in ("output", "embeddings", "preview", "review")]
    names = [name for value in given for name in (value if isinstance(value, list) else [value])]
    return {Path(name).resolve() for name in names if isinstance(name, str) and os.path.isfile(name)}


def chosen_by_user(cfg: Config) -> dict[str, Any]:
    """The options that the user gave a value, even if it is the default's."""
    keys = {*changed(cfg), *getattr(cfg, "typed", ())}
    values = {key: getattr(cfg, key) for key in DEFAULTS if key in keys}
    return {key: value for key, value in values.items() if value is not None or key not in CHOSEN_IF_NULL}


def updated(cfg: Config, **options: Any) -> Config:
    """A copy: options are never changed in place."""
    return Config(**vars(cfg) | options)


def completed(cfg: Config, **options: Any) -> Config:
    """Likewise, with defaults for the options that another script's, or a program's, `cfg` lacks."""
    return Config(**DEFAULTS | vars(cfg) | options)


def mixes(cfg: Config) -> bool:
    return bool(cfg.mixup or cfg.cutmix or cfg.cutmix_minmax) and not cfg.no_aug


def has_old_rules(cfg: Config, before: int = 3) -> bool:
    """An older run goes on with the images and labels that it began with, even where those were misread."""
    return getattr(cfg, "reading_rules", READING_RULES) < before


def check_combinations(cfg: Config) -> None:
    has_weights = cfg.pretrained or cfg.init_checkpoint
    if not cfg.data:
        raise UserError("no data was given. Pass --data DIR, with one folder of images for each class")
    if cfg.in_chans == 2:
        raise UserError("in_chans must be 1 (grey) or 3 (colour)")
    if cfg.aug_splits == 1:
        raise UserError("aug_splits must be 0, or at least 2")
    if cfg.aug_splits and (cfg.no_aug or not (cfg.aa or cfg.color_jitter or cfg.reprob)):
        raise UserError("aug_splits needs views that differ: set aa, color_jitter or reprob, and not no_aug")
    if cfg.aug_splits and (mixes(cfg) or cfg.bce_loss or cfg.balance == "weights"):
        raise UserError("aug_splits has a loss of its own: turn off mixup, cutmix, bce_loss and balance: weights")
    if mixes(cfg) and cfg.batch_size < 2:
        raise UserError("mixup and cutmix need a batch_size of at least 2")
    if (cfg.freeze_backbone or cfg.freeze_bn_stats is True) and not has_weights:
        raise UserError("there are only random weights to freeze: set pretrained or init_checkpoint")
    if cfg.freeze_backbone and cfg.layer_decay:
        raise UserError("layer_decay has no layers to act on with freeze_backbone: drop one")
    folds_needed = 2 if cfg.fold == "all" else cfg.fold
    if cfg.folds == 1 or folds_needed > max(1, cfg.folds):
        raise UserError("folds must be at least 2, and fold one of 1 to folds, or all")
    if cfg.patience and cfg.fold == "all":
        raise UserError("patience needs a validation split, and the last model of fold: all has none")
    if cfg.folds and not cfg.val_fraction:
        raise UserError("folds and val_fraction: 0 exclude each other")
    if cfg.patience and not cfg.val_fraction:
        raise UserError("patience needs a validation split, and val_fraction is 0")
    if cfg.group_column and cfg.group_pattern:
        raise UserError("give group_column or group_pattern, not both")
    if cfg.pixel_range and len(set(cfg.pixel_range)) == 1:
        raise UserError("pixel_range needs two different values")
    if cfg.model == "auto" and (not cfg.pretrained or cfg.init_checkpoint or cfg.model_kwargs):
        raise UserError(
            "model: auto compares pretrained models: drop pretrained: false, init_checkpoint and model_kwargs"
        )
    if cfg.multi_label and (cfg.aug_splits or cfg.balance == "sampling"):
        raise UserError("multi_label does not work with aug_splits or balance: sampling. Use balance: weights")
    if cfg.multi_label and chosen_by_user(cfg).get("eval_metric") in ("top1", "balanced_accuracy"):
        raise UserError("with multi_label, eval_metric is one of map, micro_f1, macro_f1, loss and steady_loss")
    if cfg.eval_metric in ("map", "micro_f1") and not cfg.multi_label:
        raise UserError(f"eval_metric: {cfg.eval_metric} needs multi_label")
    if cfg.min_lr > (cfg.lr or 0):
        raise UserError("min_lr needs an lr that is at least as high")


def changed(cfg: Config) -> dict[str, Any]:
    return {key: getattr(cfg, key) for key, default in DEFAULTS.items() if getattr(cfg, key) != default}


def idle_options(cfg: Config) -> list[str]:
    """Notes on options that were set but that another option switches off."""
    crops = ["scale", "ratio", "translate", "hflip", "vflip", "train_interpolation", "decode_scale"]
    switched_off = [  # when, which options, and why
        (cfg.no_aug, [*crops, "color_jitter", "aa", "reprob", "mixup", "cutmix", "cutmix_minmax"], "with no_aug"),
        (cfg.aa and "3a" not in cfg.aa, ["color_jitter"], "with aa, as in timm"),
        (not cfg.reprob, ["remode", "recount", "resplit"], "without reprob"),
        (not mixes(cfg), ["mixup_prob", "mixup_switch_prob", "mixup_mode"], "without mixup or cutmix"),
        (cfg.sched != "step", ["decay_epochs", "decay_rate"], "without sched: step"),
        (cfg.sched != "cosine", ["min_lr"], "without sched: cosine"),
        (cfg.freeze_backbone, ["freeze_bn_stats"], "with freeze_backbone"),
        (not (cfg.pretrained or cfg.init_checkpoint), ["head_fit_images"], "without pretrained or init_checkpoint"),
        (not (cfg.head_fit_images and (cfg.pretrained or cfg.init_checkpoint)), ["head_penalty"], "without a head fit"),
        (cfg.folds, ["val_fraction"], "with folds"),
        (not cfg.val_fraction or cfg.fold == "all", ["eval_metric"], "without a validation split"),
        (cfg.multi_label, ["bce_loss"], "with multi_label, which always uses it"),
        (not cfg.ema, ["ema_decay"], "without ema"),
        (not (cfg.bce_loss or cfg.multi_label), ["bce_target_thresh"], "without bce_loss"),
        (cfg.bce_loss and not (mixes(cfg) or cfg.smoothing), ["bce_target_thresh"], "without mixing or smoothing"),
    ]
    given = changed(cfg)
    return [
        f"{key} has no effect {why}" for is_off, keys, why in switched_off for key in keys if is_off and key in given
    ]


def apply_extras(cfg: Config) -> None:
    sys.path.extend(cfg.ExtraPath)
    os.environ.update(cfg.ExtraEnv)


def to_yaml(cfg: Config) -> str:
    sections = {section: {key: getattr(cfg, key) for key in keys} for section, keys in SECTIONS.items()}
    whole = {"ExtraPath": cfg.ExtraPath, "ExtraEnv": cfg.ExtraEnv, **sections}
    return yaml.safe_dump(whole, sort_keys=False, allow_unicode=True)
