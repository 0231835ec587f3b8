"""--exclude: the files to leave out, by pattern or by list."""

import fnmatch
import os
import re
from collections.abc import Callable
from functools import cache

from plainfit.errors import UserError, abbreviate
from plainfit.imaging.folders import is_table
from plainfit.imaging.images import is_image
from plainfit.logs import log
from plainfit.names import folded
from plainfit.tables import label_tables, table_cells


class Exclusion:
    """Use it in a `with` block around all parts of a set. At its end it says what was left out."""

    def __init__(self, entries: list[str], spelt: Callable[[str], str] = folded) -> None:
        self.entries, self.spelt = list(entries), spelt
        self.listed: dict[str, str] = {}  # a real path, or the end of a path, to the entry that gives it
        self.patterns: list[tuple[str, re.Pattern, bool]] = []  # entry, expression, whether it is for whole paths
        self.left_out: set[str] = set()
        self.used: set[str] = set()
        self.real_folder = cache(os.path.realpath)
        self.names_in = cache(lambda folder: set(os.listdir(folder)))
        for entry in self.entries:
            if os.path.isfile(entry) and is_image(entry):  # as the shell expands a pattern without quotes
                self.listed[self.real(entry)] = entry
            elif os.path.isfile(entry):
                self.add_list(entry)
            elif is_table(entry) and not re.search(r"[*?]", entry):
                raise UserError(f"--exclude: the list {entry} does not exist")
            else:
                self.add_pattern(entry)

    def real(self, path: str) -> str:
        folder, name = os.path.split(os.path.abspath(path))
        return os.path.join(self.real_folder(folder), name)

    def add_list(self, file: str) -> None:
        for path in label_tables.image_cells(table_cells.read_table(file)):
            places = [place for place in (os.path.join(os.path.dirname(file), path), path) if os.path.lexists(place)]
            if places:  # where names ignore letter case, it may be there under another spelling
                is_exact = os.path.basename(places[0]) in self.names_in(os.path.dirname(places[0]) or os.curdir)
                self.listed[self.real(places[0]) if is_exact else self.spelt(self.real(places[0]))] = file
            else:
                beside_list = os.path.join(os.path.dirname(file), path)
                forms = [self.real(path), self.real(beside_list), os.path.normpath(path).replace(os.sep, "/")]
                self.listed |= dict.fromkeys(map(self.spelt, forms), file)

    def add_pattern(self, entry: str) -> None:
        """It matches the end of a path, or of a folder on the way."""
        pattern = os.path.normpath(entry.replace("\\", "/")).replace(os.sep, "/")
        forms = [(f"*/{pattern}", False)]
        if pattern[0] not in "*?":  # it may also begin at the root, or in the current folder
            forms.append((os.path.abspath(pattern).replace(os.sep, "/"), True))
        for form, whole in forms:
            form = self.spelt(form)
            expression = f"{fnmatch.translate(form)}|{fnmatch.translate(form + '/*')}"
            self.patterns.append((entry, re.compile(expression, re.IGNORECASE), whole))

    def leaves_out(self, path: str, below_data: str) -> bool:
        whole_path, below_data = self.spelt(os.path.abspath(path).replace(os.sep, "/")), self.spelt(below_data)
        hits = [entry for entry, rule, whole in self.patterns if rule.match(whole_path if whole else "/" + below_data)]
        if self.listed:
            parts = below_data.split("/")
            names = [self.real(path), os.path.splitext(parts[-1])[0], *("/".join(parts[i:]) for i in range(len(parts)))]
            hits += [self.listed[name] for name in [*names, self.spelt(names[0])] if name in self.listed]
        if hits:
            self.used.update(hits)
            self.left_out.add(path)
        return bool(hits)

    def __enter__(self) -> "Exclusion":
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if self.left_out and not error_type:
            log(f"--exclude left out {len(self.left_out)} images: {abbreviate(sorted(self.left_out), 3)}")
        if (unused := [entry for entry in self.entries if entry not in self.used]) and not error_type:
            log(f"Note: --exclude {abbreviate(map(repr, unused))} matches no image")
