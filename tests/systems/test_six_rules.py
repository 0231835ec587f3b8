"""The six rules of a run (docs/reliability.md), on random sequences of commands and mishaps.

SEQUENCES=1000 plays that many new ones, in place of the few that are seeded.
"""

import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from forking import run_forked
from helpers import COLOURS, ROOT, TINY, assert_same_run, draw_set, environment, history, picture, rows_of, saved
from listings import write
from plainfit.data.shards import content_stamp

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and limits the size of files")

NONE = ("none", 0)
STOPS = st.tuples(st.sampled_from(["kill", "term"]), st.integers(1, 14))
MISHAPS = st.one_of(st.just(NONE), STOPS, st.tuples(st.just("disk"), st.sampled_from([1, 3, 40])))
SPLITS = ["", "--class-map two.txt", "--val-split checked", "--folds 2 --fold all", "--test-path fresh"]
AMENDMENTS = ["corrections.csv", "out/guesses.csv", "sorted", "more"]
OUTPUTS = ["out/guesses.csv", "scores/mistakes.csv", "{run}/log.txt", "{run}/config.yaml", "{run}/report.html"]
WEAK = f"{TINY} --epochs 1 --lr 1e-4 --workers 0"  # so that many of its guesses are wrong


@dataclass
class Run:
    folder: str
    flags: str
    version: int  # of the inputs
    labels: dict[str, str]  # what a person has said of each image of photos/
    epochs: int = 1


class Project(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.before, self.scratch = os.getcwd(), Path(tempfile.mkdtemp())
        (self.scratch / "project/out").mkdir(parents=True)
        os.chdir(self.scratch / "project")
        draw_set(Path("photos"), 8), draw_set(Path("checked"), 2, seed=1), draw_set(Path("fresh"), 2, seed=2)
        draw_set(Path("more"), 1, seed=3)
        shutil.copytree("photos", "camera")  # new photos often hold copies of old ones
        write("two.txt", "blue", "red")
        self.corrections, self.written, self.runs, self.held_out = {}, [], [], {}
        self.version, self.rng = 0, np.random.default_rng(0)
        self.relabel(0, "red")

    def teardown(self):
        os.chdir(self.before)
        shutil.rmtree(self.scratch)

    def attempt(self, command, mishap=NONE, **variables):
        script, *words = shlex.split(command)
        argv = [str(Path(__file__).with_name("mishaps.py")), *map(str, mishap), str(ROOT / script), *words]
        status, out, err = run_forked(argv, [environment(XDG_CACHE_HOME=str(self.scratch / "cache"), **variables)])
        assert "Traceback" not in err, err
        self.nothing_that_a_person_wrote_is_lost()
        return status, out, err

    def complete(self, command, mishap=NONE):
        """Rule 6: after a mishap, the same command ends well."""
        status, out, err = self.attempt(command, mishap)
        if mishap != NONE:
            status, out, err = self.attempt(command)
        assert status == 0, f"{command}: {err}"
        return out, err

    def personal_text(self):
        return f"a person's note {len(self.written)}\n" * 100

    # Commands

    @initialize()
    def first_run(self):
        self.train("", set(), NONE)

    @rule(split=st.sampled_from(SPLITS), amendments=st.sets(st.sampled_from(AMENDMENTS), max_size=2), mishap=MISHAPS)
    def train(self, split, amendments, mishap):
        amendments = [name for name in AMENDMENTS if name in amendments and os.path.exists(name)]
        flags = " ".join([split, *(f"--amend {name}" for name in amendments)])
        labels = {path.name: path.parent.name for path in Path("photos").glob("*/*")}
        labels |= self.corrections if "corrections.csv" in amendments else {}
        run = Run(f"runs/{len(self.runs)}", flags, self.version, labels)
        command = f"train.py --data photos {WEAK} {flags} --output-dir"
        err = self.complete(f"{command} {run.folder}", mishap)[1]
        if mishap != NONE:
            twin = Path(tempfile.mkdtemp(dir=self.scratch))
            err = self.complete(f"{command} {twin}")[1]
            assert_same_run(Path(run.folder), twin)
            assert Path(run.folder, "images.csv").read_bytes() == (twin / "images.csv").read_bytes()
            assert visible_files(Path(run.folder)) == visible_files(twin)
        self.runs.append(run)
        self.check_validation_images(run)
        check_counts(err, run)

    @rule(mishap=MISHAPS)
    def extend(self, mishap):
        """With the short command: what it leaves out keeps the run's value."""
        run = self.runs[-1]
        if run.version == self.version:
            run.epochs += 1
            self.complete(f"train.py --data photos --output-dir {run.folder} --epochs {run.epochs}", mishap)
            assert len(history(Path(run.folder))) == run.epochs
            self.check_validation_images(run)

    @rule(mishap=st.one_of(MISHAPS, st.tuples(st.just("save"), st.integers(1, 9))))
    def predict(self, mishap):
        command = f"predict.py {self.runs[-1].folder} camera --batch-size 2 --workers 1 -o out/guesses.csv"
        text = self.personal_text()
        self.written += [text] * (mishap[0] == "save")
        self.attempt(command, mishap, USERS_TEXT=text)
        self.complete(command)
        self.version += 1

    @rule(mishap=MISHAPS)
    def sort(self, mishap):
        self.complete(f"predict.py {self.runs[-1].folder} camera --sort-into sorted", mishap)
        copies, originals = (
            sorted(path.read_bytes() for path in Path(at).glob("*/[!.]*")) for at in ("sorted", "camera")
        )
        assert copies == originals

    @rule(amendment=st.sampled_from(["out/guesses.csv", "sorted"]), mishap=MISHAPS)
    def evaluate(self, amendment, mishap):
        """Rule 1: guesses laid over labelled images change no score."""
        run = self.runs[-1]
        if os.path.exists(amendment) and "--class-map" not in run.flags:
            command = f"evaluate.py {run.folder} photos --json --output-dir scores"
            plain, amended = self.complete(command, mishap)[0], self.complete(f"{command} --amend {amendment}")[0]
            assert json.loads(plain)["confusion"] == json.loads(amended)["confusion"]

    @precondition(lambda self: not os.path.exists("model.onnx") and len(self.runs) > 2)  # it is slow
    @rule(mishap=MISHAPS)
    def export(self, mishap):
        self.complete(f"export.py {self.runs[-1].folder} model.onnx", mishap)
        answers = [self.complete(f"predict.py {model} checked")[0] for model in (self.runs[-1].folder, "model.onnx")]
        assert len({tuple(row.split(",")[1] for row in rows.splitlines()) for rows in answers}) == 1

    # What a person does between them

    @rule()
    def move_the_project(self):
        os.chdir(Path.cwd().rename(self.scratch / f"{Path.cwd().name} moved"))

    @rule()
    def lose_the_table(self):
        """It is made again, as it was."""
        run = self.runs[-1]
        if run.version == self.version:
            file = Path(run.folder, "images.csv")
            before = [(Path(row["path"]).name, row["split"], row["label"]) for row in rows_of(file)]
            file.unlink()
            self.complete(f"train.py --data photos --output-dir {run.folder}")
            assert [(Path(row["path"]).name, row["split"], row["label"]) for row in rows_of(file)] == before

    @rule(name=st.sampled_from(OUTPUTS))
    def edit_an_output(self, name):
        path = Path(name.format(run=self.runs[-1].folder))
        if path.exists():
            self.written.append(path.read_text() + self.personal_text())
            path.write_text(self.written[-1])
        if name == "out/guesses.csv":  # it is no table now
            self.complete(f"predict.py {self.runs[-1].folder} camera -o {name}")
            self.version += 1

    @rule(folder=st.sampled_from(["photos", "more"]), name=st.sampled_from(list(COLOURS)), is_copy=st.booleans())
    def add_an_image(self, folder, name, is_copy):
        path = Path(folder, name, f"added{self.version}.png")
        if is_copy:
            shutil.copy(f"photos/{name}/{name}0_{4 + self.version % 4}.png", path)
        else:
            picture(COLOURS[name], self.rng).save(path)
        self.version += 1

    @rule(number=st.integers(0, 3), label=st.sampled_from(["red", "RED", "_leave_out", "_Leave_Out"]))
    def relabel(self, number, label):
        self.corrections[f"blue0_{number}.png"] = label
        write("corrections.csv", "path,label", *(f"photos/blue/{name},{new}" for name, new in self.corrections.items()))
        self.version += 1

    # The rules

    def check_validation_images(self, run):
        """Rules 1 and 2."""
        folder, photos = Path(run.folder), {path.name: path for path in Path("photos").glob("*/*")}
        best = saved(folder, "best.pth")
        assert set(best["classes"]) <= set(COLOURS)
        table = rows_of(folder / "images.csv")
        own = {Path(row["path"]).name: row for row in table if Path(row["path"]).parts[-3] == "photos"}
        assert all(row["label"] == run.labels[name].lower() for name, row in own.items() if row["split"] != "none")
        trained = {row["group"] for row in table if row["split"] == "train"} - {""}
        assert not [
            row for row in table if row["split"] in ("val", "test") and not row["leak"] and row["group"] in trained
        ]
        if "--val-split" in run.flags:
            return
        is_pooled = "--folds" in run.flags
        rows = rows_of(folder / ("folds.csv" if is_pooled else "val_split.csv"))
        scored = {Path(row["path"]).name: row["label"] for row in rows}
        assert scored == {name: run.labels[name].lower() for name in scored}
        assert set(scored) == {name for name, row in own.items() if row["split"] == "val" or row.get("fold")}
        if not is_pooled:
            contents = {content_stamp(photos[name].read_bytes())[1] for name in scored}
            assert not contents & set(best["trained_on"]["contents"].tolist())
            if not run.flags.strip():
                self.held_out.setdefault(len(photos), set(scored))
            usual = self.held_out.get(len(photos), set(scored))
            assert set(scored) == {name for name in usual if run.labels[name].lower() in best["classes"]}

    @invariant()
    def every_figure_describes_best_pth(self):
        """Rule 3."""
        for run in self.runs:
            folder = Path(run.folder)
            best, page = saved(folder, "best.pth"), (folder / "report.html").read_text()
            last_line = [line for line in (folder / "log.txt").read_text().splitlines() if line[0] == "{"][-1]
            assert json.loads(last_line)["best_epoch"] == best["epoch"]
            assert "top1" not in best["scores"] or f"<b>{best['scores']['top1']:.1f}%</b>" in page
            if "--test-path" in run.flags:
                test = json.loads((folder / "test.json").read_text())
                tested = [row for row in rows_of(folder / "images.csv") if row["split"] == "test" and not row["leak"]]
                assert test["count"] == len(tested)
                assert test["epoch"] == best["epoch"] and f"Test score<b>{test['top1']:.1f}%" in page

    @invariant()
    def nothing_that_a_person_wrote_is_lost(self):
        """Rule 4. A backup holds only what a person wrote, and a table of guesses is whole."""
        files = {
            path: path.read_bytes() for path in Path().rglob("[!.]*.*") if path.suffix != ".png" and path.is_file()
        }
        written = {text.replace("\r\n", "\n") for text in self.written}
        texts = {path: content.decode(errors="replace").replace("\r\n", "\n") for path, content in files.items()}
        assert all(any(text.startswith(own) for text in texts.values()) for own in written)
        assert [path for path, text in texts.items() if path.suffix == ".bak" and text not in written] == []
        guesses = texts.get(Path("out/guesses.csv"), "a person's")
        assert "a person's" in guesses or len(guesses.splitlines()) == 25


def visible_files(folder):
    return {
        path.relative_to(folder)
        for path in folder.rglob("[!.]*")
        if not path.match("*.log.json") and "prev" not in path.name
    }


def check_counts(log, run):
    """Rule 5."""
    rows = rows_of(Path(run.folder, "images.csv"))
    given = ["photos", *(word for word in run.flags.split() if word in ("checked", "fresh"))]
    paths = [str(path.absolute()) for folder in given for path in Path(folder).glob("*/*")]
    added = sum(map(int, re.findall(r"(\d+) added,", log)))
    assert len({row["path"] for row in rows}) == len(rows) == len(paths) + added and {*paths} <= {
        row["path"] for row in rows
    }
    for split, title in {"train": "Training", "val": "Validation", "test": "Test", "none": "Not used"}.items():
        logged = sum(map(int, re.findall(rf"(?m)^{title}: (\d+) images", log)))
        assert logged == sum(row["split"] == split for row in rows), log
    assert all(row["note"] for row in rows if row["split"] == "none")
    assert history(Path(run.folder))[0]["train_images"] == sum(row["split"] == "train" for row in rows)


SEQUENCES = int(os.environ.get("SEQUENCES", 0))
Project.TestCase.settings = settings(
    max_examples=SEQUENCES or 4,
    stateful_step_count=12 if SEQUENCES else 8,
    derandomize=not SEQUENCES,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # shrinking would take an hour
    suppress_health_check=list(HealthCheck),
)
TestProject = Project.TestCase
