"""The shape of the project: a small core that runs without the extras, and imports that point one way."""

import ast
import graphlib
import json
import re
import shutil

import pytest

from helpers import ROOT, TINY, copy_of_project, draw_set, history, run

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in [*ROOT.glob("*.py"), *ROOT.glob("extras/[a-z]*.py")]
}
SESSION = """
import sys, config, errors, train

for words in sys.argv[1:]:
    script, *words = words.split()
    try:
        with errors.explained():
            module = __import__(script)
            module.main(config.parse(words) if script == "train" else module.parse_args(words))
    except SystemExit:
        pass
"""


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]


def imports_of(name, everywhere):
    tree = ast.parse(MODULES[name].read_text())
    return set(imported(ast.walk(tree) if everywhere else tree.body)) & MODULES.keys()


def loaded_by(name):
    return {name}.union(*map(loaded_by, imports_of(name, everywhere=False)))


def files_listed_for(purpose):
    (row,) = re.findall(rf"^\| {purpose} \|.*", (ROOT / "docs/editing.md").read_text(), re.MULTILINE)
    return re.findall(r"`(.+?)`", row)


def copy_for(folder, *purposes):
    for purpose in purposes:
        for name in files_listed_for(purpose):
            shutil.copy(ROOT / name, folder)
    return {path.stem for path in folder.glob("*.py")}


def test_no_import_circle():
    graph = {name: imports_of(name, everywhere=True) for name in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES) > 50


def test_the_root_stays_small():
    assert len(list(ROOT.glob("*.py"))) <= 42


def test_a_copy_predicts_with_the_listed_files(trained, data, tmp_path):
    listed = copy_for(tmp_path, "To predict")
    assert listed == loaded_by("predict") and len(listed) <= 20
    out, _ = run(tmp_path / "predict.py", f"{trained} {data / 'val/red'}", PYTHONPATH="")
    assert [row.split(",")[1] for row in out.splitlines()[1:]] == ["red"] * 5


@pytest.mark.parametrize("with_empty_folder", [False, True])
def test_a_copy_without_extras_trains_resumes_and_names_what_is_gone(tmp_path, with_empty_folder):
    listed = copy_for(tmp_path, "To predict", "To train, also") - {"predict"}
    assert listed == loaded_by("train") and len(listed) <= 34
    shutil.copy(ROOT / "evaluate.py", tmp_path)
    if with_empty_folder:
        (tmp_path / "extras").mkdir()
    data, out = draw_set(tmp_path / "data", 10), tmp_path / "out"
    (data / "README.txt").write_text("My photos")
    (tmp_path / "session.py").write_text(SESSION)
    training = f"train --data {data} {TINY} --output-dir {out}"
    commands = [training, f"{training} --epochs 3", f"evaluate {out} {data} --json"]
    commands += [f"{training}2 --multi-label", f"evaluate {out} {out}/val_split.csv"]
    commands += [
        f"predict {out} {data} --explain {tmp_path}/why",
        f"train --data {data} --model auto --output-dir {out}3",
    ]
    printed, err = run(tmp_path / "session.py", " ".join(f"'{words}'" for words in commands), PYTHONPATH="")
    assert len(history(out)) == 3 and json.loads(printed)["count"] == 30 and (out / "report.html").exists()
    assert "as extras/near_copies.py is not there" in err and "Traceback" not in err and "failed" not in err
    named = re.findall(r"error: this needs extras/(\w+)\.py", err)
    assert named == ["multi_label_metrics", "label_tables", "prediction_files", "auto"]


def test_one_deleted_extra_costs_only_its_own_capability(tmp_path):
    copy_of_project(tmp_path)
    for name in ("near_copies", "prediction_files", "table_paths"):
        (tmp_path / f"extras/{name}.py").unlink()
    data, new = draw_set(tmp_path / "data", 5), draw_set(tmp_path / "new", 1, seed=3)
    (data / "README.txt").write_text("My photos")
    flags = f"--data {data} {TINY} --amend {new} --output-dir {tmp_path / 'out'}"
    assert "3 added" in run(tmp_path / "train.py", flags, PYTHONPATH="")[1]
    assert run(tmp_path / "audit.py", str(data), status=1, PYTHONPATH="")[1].startswith("error: this needs extras/near")
