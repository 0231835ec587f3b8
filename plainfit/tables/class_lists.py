"""Read a list of classes, as people type it."""

import re
from collections import Counter
from collections.abc import Collection

from plainfit.errors import UserError, abbreviate, read_text
from plainfit.logs import say_once
from plainfit.names import composed, loosely

HEADING = re.compile(r"((my|the|our|list of) )?(class(es)?|(class )?names?|labels?|categor(y|ies))", re.IGNORECASE)
UNDERLINE, COMMENT = re.compile(r"[-=_*]{3,}"), re.compile(r"#(?!\d)")
LIST_MARK = re.compile(r"^(([-*•\u2013\u2014]|[a-z]\))\s+|\d+[.)](\s+|(?=[^\W\d])))")
QUOTES = " ,;\"'[]"


def in_order_of_numbers(file: str, lines: list[str], known: Collection[str]) -> list[str]:
    """The names of a list such as YOLO's, with lines like '0: red'. Any other list stays as it is."""
    pairs = [re.fullmatch(r"\{?(\d{1,9})\s*:\s*(.+?)[,}]?(\s+#.*)?", line) for line in lines]
    names = {int(pair[1]): pair[2].strip(QUOTES) for pair in pairs if pair}
    counts_up = len(names) > 1 and max(names) - min(names) == len(names) - 1 and min(names) < 2
    if not counts_up or any(str(number) in known for number in names):
        return lines
    below = lines[next(at for at, pair in enumerate(pairs) if pair) :]
    if len(names) < sum(map(bool, pairs)) or any(":" not in line and line[0].isalnum() for line in below):
        raise UserError(f"{file} numbers its classes, so give each of them a number of its own")
    return [names[number] for number in sorted(names)]


def class_lines(file: str, known: Collection[str] | None) -> list[tuple[str, str]]:
    """(name, description). A line may be 'name: description', unless it is the name of one of the `known` classes.

    Without those there is no telling, and every line is a name."""
    lines = [composed(line.strip()) for line in read_text(file).split("\n") if line.strip()]
    lines = in_order_of_numbers(file, lines, known or ())
    whole = set(map(loosely, lines if known is None else known))
    numbers = [number[1] for line in lines if (number := re.match(r"#?(\d+)\s+\w", line))]
    is_numbered = len(numbers) > 1 and numbers == [str(int(numbers[0]) + step) for step in range(len(numbers))]
    has_headings = not all(line.endswith(":") for line in lines)
    found: list[tuple[str, str]] = []
    for line, below in zip(lines, [*lines[1:], ""], strict=False):
        name, _, description = line.partition(":")
        is_title = not found and (HEADING.fullmatch(name.strip()) or UNDERLINE.fullmatch(below))
        if loosely(line) in whole:
            found.append((line, ""))
        elif loosely(name) in whole:
            found.append((name.strip(), description.strip()))
        elif is_title and description:  # as in 'classes: [cat, dog]'
            found += [(part.strip(QUOTES), "") for part in description.split(",")]
        elif is_title or (line.endswith(":") and has_headings) or COMMENT.match(line) or UNDERLINE.fullmatch(line):
            say_once(f"{file}: '{line}' is taken for a heading, and is no class")
        else:
            name = re.sub(r"^#?\d+\s+", "", name) if is_numbered else LIST_MARK.sub("", name)
            found.append((name.strip(QUOTES), description.strip()))
    return [(name, description) for name, description in found if name]


def read_class_map(file: str, known: Collection[str] | None = None) -> list[str]:
    classes = [name for name, _ in class_lines(file, known)]
    if repeated := [name for name, count in Counter(classes).items() if count > 1]:
        raise UserError(f"{file} lists {abbreviate(repeated)} more than once")
    if not classes:
        raise UserError(f"{file} is empty. It needs one class name a line.")
    return classes
