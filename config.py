"""From YAML files and flags to one `Config`: default.yaml, imported files, the user's file, flags.

To add an option, give it a line in default.yaml. Its default decides its type, unless it has a rule in
plainfit/options/options.py.
"""

import argparse
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from plainfit.errors import UserError, read_text, suggestion
from plainfit.from_python import answer_caller
from plainfit.migration import old_checkpoints
from plainfit.options import rules
from plainfit.options.arguments import add_extra_import, add_flags, flag, given_flags, with_dashes
from plainfit.options.options import (
    DEFAULTS,
    HEADINGS,
    NO_RESUME,
    NULLS,
    OPTIONS,
    SECTIONS,
    Config,
    changed,
    check_combinations,
    convert,
    is_list_file,
)
from plainfit.options.rules import path
from plainfit.privacy import HIDDEN, public_name

Options = dict[str, Any]

MOST_IMPORTS = 100
LISTS_OF_PATHS = ("ExtraPath", "ExtraImport")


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


def names_in(node: yaml.Node, file: Path) -> list[str]:
    """One name, a list of them, or the values of a mapping."""
    names = plain(node, file)
    names = names.values() if isinstance(names, dict) else [names] if isinstance(names, str) else names
    try:
        return [path(name) for name in names if str(name).lower() not in NULLS]
    except ValueError as wanted:
        raise UserError(f"{file}, line {node.start_mark.line + 1}: each path must be {wanted}") from None


def imported(node: yaml.Node, file: Path, read: Callable[[Path], Options]) -> Options:
    """Where the files of ImportConfig disagree, the one named for a key's own section wins, or else the later."""
    if not isinstance(node, yaml.MappingNode):
        return merge(*(read(file.parent / name) for name in names_in(node, file)))
    layers: list[Options] = []
    of_own_section: Options = {}
    for name, target, place in entries(node, file):
        if (section := HEADINGS.get(name.lower())) not in SECTIONS:
            raise UserError(f"{place}: unknown section '{name}'.{suggestion(name, SECTIONS)}")
        layers.append(imported(target, file, read))
        of_own_section |= {key: value for key, value in layers[-1].items() if key in SECTIONS[section]}
    return merge(*layers, of_own_section)


def read_file(file: Path, parents: tuple[Path, ...] = (), files_read: Iterator[int] | None = None) -> Options:
    """The options of one YAML file, over those of the files that it imports."""
    if file.resolve() in parents:
        raise UserError(f"{file} imports itself through ImportConfig")
    files_read = files_read or itertools.count(1)
    if next(files_read) > MOST_IMPORTS:
        raise UserError(f"{parents[0]} imports files over {MOST_IMPORTS} times, which is the limit")
    try:
        text = read_text(file).expandtabs(4)
        rules.refuse_huge_yaml(text)
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = f", line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else f": {error}"
        raise UserError(f"{file}{problem}. Write 'key: value', with Windows paths in single quotes.") from None
    inherited: Options = {}
    own: Options = {}
    for name, node, where in entries(root, file):
        heading = HEADINGS.get(name.lower().replace("_", ""))
        if heading == "ImportConfig":
            read_import = partial(read_file, parents=(*parents, file.resolve()), files_read=files_read)
            inherited = imported(node, file, read_import)
        elif heading in LISTS_OF_PATHS:
            own[heading] = [os.path.abspath(file.parent / name) for name in names_in(node, file)]
        elif heading == "ExtraEnv":
            own[heading] = environment(node, file)
        else:
            for typed_key, value, place in entries(node, file) if heading else [(name, node, where)]:
                key = typed_key.lower().replace("-", "_")
                if key in own:
                    raise UserError(f"{place}: '{key}' is given twice; keep one")
                own[key] = convert(key, plain(value, file), place)
    return merge(inherited, own)


def merge(*layers: Options) -> Options:
    merged = {key: value for layer in layers for key, value in layer.items()}
    merged |= {key: [name for layer in layers for name in layer.get(key, [])] for key in LISTS_OF_PATHS}
    merged["ExtraEnv"] = {name: value for layer in layers for name, value in layer.get("ExtraEnv", {}).items()}
    return merged


def default_output_dir(cfg: Config, data: str) -> str:
    place = Path(os.path.abspath(data))
    name = re.sub(r"[^\w.-]+", "_", place.name if place.is_dir() else place.stem)
    return os.path.join("runs", f"{name}_fold{cfg.fold}" if cfg.folds and cfg.fold != "all" else name)


def parse(argv: Sequence[str] | None = None, description: str | None = None) -> Config:
    """The checked options of a train.py command line."""
    parser = argparse.ArgumentParser(
        usage="%(prog)s [--config FILE] [--option VALUE ...]",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE", help="YAML file with the options that differ from default.yaml")
    add_extra_import(parser)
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
    cfg = Config(**merge(DEFAULTS, from_file, from_flags, {"ExtraImport": args.extra_import}))
    cfg.typed = {*from_file, *from_flags}
    check_combinations(cfg)
    if cfg.output_dir is None:
        earlier = old_checkpoints.begun_under_secret_name(default_output_dir(cfg, cfg.data))
        cfg.output_dir = earlier or default_output_dir(cfg, public_name(cfg.data).removeprefix(HIDDEN))
    for key in (key for key, option in OPTIONS.items() if option.rule is path and key in changed(cfg)):
        name = getattr(cfg, key)
        inside_data = key.endswith("_split") and os.path.exists(os.path.join(cfg.data, name))
        if key != "output_dir" and not inside_data and os.path.exists(os.path.dirname(name) if "{" in name else name):
            setattr(cfg, key, os.path.abspath(name))  # so that config.yaml works from any folder
    cfg.amend = [os.path.abspath(entry) for entry in cfg.amend]
    cfg.exclude = [os.path.abspath(entry) if is_list_file(entry) else entry for entry in cfg.exclude]
    return cfg


def of_this_process(description: str | None) -> Config:
    """The options of its command line. Call this before torch is imported, which reads the environment."""
    cfg = parse(description=description)
    apply_extras(cfg)
    answer_caller(cfg)
    return cfg


def apply_extras(cfg: Config) -> None:
    sys.path.extend(cfg.ExtraPath)
    os.environ.update(cfg.ExtraEnv)
