"""Rules that turn what a user typed into a value of some kind, or say what they want instead."""

import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import yaml

Rule = Callable[[Any], Any]  # text, or a list or mapping of texts, to a value; raises ValueError with what it wants
DEEPEST_YAML, MOST_YAML_VALUES = 20, 100_000
EXPONENT_FORM = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")  # 1e-3, which PyYAML would take for text


class ValueLoader(yaml.SafeLoader):
    pass


def refuse_huge_yaml(text: str, most_values: int = MOST_YAML_VALUES) -> None:
    """Raises a YAMLError. An alias counts for all that it repeats, since a few lines could stand for billions."""
    anchored: dict[str | None, tuple[int, int]] = {}  # (values, levels)
    open_nodes: list[list] = [[None, 0, 0]]  # each one's anchor, the count at its start, and the levels below it
    values = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        problem, levels = None, 0
        if isinstance(event, yaml.AliasEvent):
            size, levels = anchored.get(event.anchor, (1, 0))
            values += size
            problem = "it refers to itself" if any(event.anchor == anchor for anchor, *_ in open_nodes) else None
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = (1 + len(event.value) // 10, 0)  # a text may hold a list of its own
            values += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append([event.anchor, values, 0])
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, below = open_nodes.pop()
            values, levels = values + 1, below + 1
            anchored[anchor] = (values - before, levels)
        open_nodes[-1][2] = max(open_nodes[-1][2], levels)
        if len(open_nodes) - 1 + levels > DEEPEST_YAML or values > most_values:
            problem = f"it is over the limits of {DEEPEST_YAML} levels and {MOST_YAML_VALUES:,} values"
        if problem:
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]


def load_yaml(text: str, loader: Any) -> Any:
    """Of one value, in which aliases cannot make more than was written."""
    refuse_huge_yaml(text, min(len(text) + 1, MOST_YAML_VALUES))
    return yaml.load(text, loader)


ValueLoader.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT_FORM, list("-+.0123456789"))
TRUTH = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)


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
        value = None if raw == "None" else load_yaml(raw, ValueLoader)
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
            raw = load_yaml(pairs_as_yaml(" ".join(raw) if isinstance(raw, list) else raw), yaml.BaseLoader)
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
RULE_OF_TYPE: dict[type, Rule] = {
    bool: boolean,
    int: number(int, -math.inf),
    float: number(float, -math.inf),
    str: text,
    dict: keywords,
}


def rule_like(default: Any) -> Rule:
    """For an option without a rule. A list may have any length, and its items are like the default's first."""
    if not isinstance(default, list):
        return RULE_OF_TYPE.get(type(default), as_yaml_reads)
    each = several(rule_like(default[0] if default else None))
    return lambda raw: each(raw if isinstance(raw, list) else re.findall(r"[^\s,\[\]]+", str(raw)))
