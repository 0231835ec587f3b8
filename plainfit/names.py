"""How the names of files, classes and columns are spelt and compared.

Stored runs depend on each of these rules, so do not merge them.
"""

import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

# What one patient or the like is called, in a column's or folder's name. An earlier word covers the later ones.
SUBJECTS = ["patient", "participant", "subject", "person", "case", "study", "specimen", "slide", "lesion", "video"]
SUBJECT = re.compile(rf"({'|'.join(SUBJECTS)}|group(?=id))(id|no|nr|num|number|code|name|key|(instance)?uid)?")
NAMED_GROUP = "group"  # the kind of a subject that the user has named
SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_NAMES |= dict.fromkeys(["val", "valid", "validation", "dev"], "val")

JOINER = "|"  # between the labels of one image, in what is read here and in what the scripts write
MISSING = re.compile(r"|NA|<NA>|\\N|(?i:n/a|null|nan|#(n/a|nv|null!|value!|ref!|name\?|num!|div/0!))")
FORMULA = re.compile(r"(?!-?\d+(\.\d+)?$)'*[\s=+\-@]")  # what a spreadsheet would run; a plain number is harmless
OTHER = "other"  # the second class of a model that has seen only one
DEFECTIVE = re.compile(
    r"other|bad|ng|nok|not.?(ok|good)|scrap|broken|abnormal|anomal(y|ies|ous)"
    r"|(defect|reject|fail|fault|crack|damage)(s|y|e?d|ive)?",
    re.IGNORECASE,
)
GOOD = re.compile(r"good|ok(ay)?|pass(ed)?|normal|sound|healthy|intact", re.IGNORECASE)
NO_LABEL, LEAVE_OUT = "_none", "_leave_out"
SET_APART = ("_unfamiliar", "_unsure", NO_LABEL)  # folders that predict.py sorts into, and that are no classes
LISTING_HEADER = ["path", "label", "escaped"]  # of a table whose labels are exact, as val_split.csv's


def composed(name: str) -> str:
    """macOS stores an accent apart from its letter; others store them as one."""
    return unicodedata.normalize("NFC", name)


def folded(name: str) -> str:
    """The rule for comparing a typed name with a file's, a class's or a column's. As on Windows and macOS, neither
    letter case nor the form of an accent counts."""
    return composed(name).casefold()


def without_zero_fraction(cell: str) -> str:
    """One empty cell makes pandas write every whole number of its column as 1.0, and NumPy writes 1.0e+00."""
    whole = re.fullmatch(r"(-?\d+)([.,]0+)?([eE]\+0+)?", cell)
    return whole[1] if whole else cell


def loosely(name: str) -> str:
    """The same for spellings that people take for one name."""
    return folded(without_zero_fraction(name.strip()))


def digest(text: str) -> str:
    return hashlib.sha1(os.fsencode(text)).hexdigest()[:8]


def folder_names(labels: Sequence[str]) -> dict[str, str]:
    """A name of its own for each label, on any file system, that cannot lead to another place."""
    plain = {label: re.sub(r'[\x00-\x1f/\\:*?"<>|]|^[. ]|[. ]$', "_", label)[:60] or "_" for label in labels}
    taken = Counter(name.casefold() for name in [*plain.values(), *SET_APART])
    return {label: name if taken[name.casefold()] == 1 else f"{name}_{digest(label)}" for label, name in plain.items()}


def natural(name: str) -> tuple[list[int | str], str]:
    """A sort key that puts 2 before 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))], name


def without_numbers(name: str) -> str:
    """The same for patient7 and patient12."""
    return re.sub(r"\d+", "#", name)


def without_leading_zeros(name: str) -> str:
    return re.sub(r"^0+(?=\d+$)", "", name)


def subject_name(kind: str, cell: str) -> str:
    """As "patient 7". It stays text in a spreadsheet, which would turn the id 007 into 7."""
    return "" if MISSING.fullmatch(cell) else f"{kind} {without_leading_zeros(loosely(cell))}"


class Spellings:
    """Gives a label the spelling of the class that it means. A spreadsheet turns 007 into 7, and true into TRUE."""

    def __init__(self, classes: Collection[str]) -> None:
        self.exact = set(classes)
        keys = Counter(map(self.key, classes))
        self.by_key = {self.key(name): name for name in classes if keys[self.key(name)] == 1}

    @staticmethod
    def key(label: str) -> str:
        return without_leading_zeros(loosely(label))

    def among_classes(self, label: str) -> str:
        return label if label in self.exact else self.by_key.get(self.key(label), label)

    def __call__(self, label: str) -> str:
        """A new class keeps its first spelling."""
        return label if label in self.exact else self.by_key.setdefault(self.key(label), composed(label))
