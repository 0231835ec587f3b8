import csv
import json
import random
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

import audit
from docs import demo
from helpers import COLOURS, draw_set, fixed_view, options, picture
from plainfit.data import layouts
from plainfit.errors import UserError
from plainfit.models import dinov2, inference


def run_audit(capsys, *words):
    capsys.readouterr()
    audit.main(audit.parse_args([*map(str, words), "--device", "cpu"]))
    printed = capsys.readouterr().out
    return json.loads(printed) if "--json" in words else printed


@pytest.fixture
def offline(monkeypatch):
    def refuse(*_, **__):
        raise OSError("no connection")

    monkeypatch.setattr(dinov2, "hf_hub_download", refuse)


def test_findings_and_the_list_that_training_takes(data, trained, tmp_path, capsys):
    root, out = shutil.copytree(data, tmp_path / "set"), tmp_path / "audit"
    draw_set(root / "test", 2, seed=2)
    planted = {
        "train/red/leak.png": Image.open(root / "val/red/red1_0.png"),
        "test/blue/leak.png": ImageOps.mirror(Image.open(root / "train/blue/blue0_0.png")),
        "train/green/conflict.png": Image.open(root / "train/red/red0_1.png"),
        "train/blue/=<b>wrong.png": picture(COLOURS["green"], np.random.default_rng(7)),
        "train/red/blank.png": Image.new("L", (30, 30), 255),
        "val/red/mask.png": Image.fromarray(np.tri(30, dtype=bool)),
    }
    for name, image in planted.items():
        image.save(root / name)
    (root / "train/red/broken.png").write_bytes(b"")
    out.mkdir()
    (out / "audit.html").write_text("my notes")
    before = {path: path.read_bytes() for path in root.rglob("*.png")}

    def paths(*names):
        return [f"{root}/{name}.png" for name in names]

    found = run_audit(capsys, root, "--model", trained, "--json", "--output-dir", out)
    assert len(found["copies"]) == 3
    assert found["leaks"] == paths("val/red/red1_0", "test/blue/leak")
    assert found["conflicts"] == [paths("train/green/conflict", "train/red/red0_1")]
    assert found["odd_ones"] == paths("train/red/blank", "val/red/mask")
    assert found["skipped"] == paths("train/red/broken")
    suspects = {(row["path"], row["label"], row["suggested"]) for row in found["suspect_labels"]}
    wrong, conflict = paths("train/blue/=<b>wrong", "train/green/conflict")
    assert suspects == {(wrong, "blue", "green"), (conflict, "green", "red")}
    assert 90 < found["estimate"]["top1"] < 100 and found["estimate"]["count"] == 67
    assert found["estimate"]["top1_by_split"]["val"] == 100 > found["estimate"]["top1_by_split"]["train"]
    assert before == {path: path.read_bytes() for path in root.rglob("*.png")}

    page = (out / "audit.html").read_text()
    assert "=&lt;b&gt;wrong" in page and "<b>wrong" not in page and page.count("<img") == 10
    assert (out / "audit.html.bak").read_text() == "my notes"
    kept = layouts.read_for_audit(options(f"--exclude {out}/exclude.csv", root))
    left_out = set(map(str, before)) - set(kept.path[kept.split != "none"])
    leaked = paths("train/red/leak", "train/blue/blue0_0")
    assert left_out == {*leaked, *found["conflicts"][0], *found["odd_ones"], *found["skipped"]}

    listed = (out / "exclude.csv").read_bytes()
    again = run_audit(capsys, root, "--model", trained, "--exclude", out / "exclude.csv", "--output-dir", out)
    assert "Leaks: none found" in again and "Conflicts: none found" in again
    assert (out / "exclude.csv.bak").read_bytes() == listed


def test_without_weights_the_pixels_are_still_checked(data, offline, capsys):
    words = data, "--group-pattern", r"(red\d_0|blue|green\d|red\d)"
    found = run_audit(capsys, *words, "--json")
    assert found["estimate"] is None and "no connection" in found["not_checked"]
    assert [len(group) for group in found["straddling_groups"]] == [20]
    said = run_audit(capsys, *words)
    assert "Not checked: labels" in said and "Suspect labels" not in said and "Groups in two splits: 1" in said


def test_several_labels(data, trained, tmp_path, capsys):
    files = sorted(data.glob("train/*/*.png"))[::3]
    rows = [(path, f"{path.parent.name}|any") for path in files] + [(shutil.copy(files[0], tmp_path), "any")]
    with (tmp_path / "set.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "labels"), *rows])
    words = "--multi-label", "true", "--model", trained, "--json", "--output-dir", tmp_path / "out"
    found = run_audit(capsys, tmp_path / "set.csv", *words)
    assert len(found["conflicts"]) == 1 and "several labels" in found["not_checked"]


def test_drawings_are_not_odd_among_drawings(offline, tmp_path, capsys):
    for name in demo.CORNERS:
        (tmp_path / name).mkdir()
        for seed in range(8):
            demo.draw_shape(name, random.Random(f"{name}{seed}")).save(tmp_path / name / f"{seed}.png")
    assert run_audit(capsys, tmp_path, "--json")["odd_ones"] == []


def test_refusals(data, tmp_path, capsys, monkeypatch):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.png").write_bytes(b"no image")
    with pytest.raises(UserError, match="no image can be read"):
        run_audit(capsys, tmp_path)
    with pytest.raises(UserError, match="not a file, a run folder"):
        run_audit(capsys, data, "--model", "nowhere")
    monkeypatch.setattr(audit, "MOST_IMAGES", 59)
    with pytest.raises(UserError, match="60 images is over the audit's limit of 59"):
        run_audit(capsys, data)


def test_a_second_audit_reads_only_new_images(data, trained, tmp_path, capsys, monkeypatch):
    words = shutil.copytree(data, tmp_path / "set"), "--model", trained, "--json", "--cache-dir", tmp_path / "cache"
    run_audit(capsys, *words)
    draw_set(tmp_path / "new", 1, seed=8)
    read, logits_of = [], inference.logits_of
    monkeypatch.setattr(inference, "logits_of", lambda *args: read.append(len(args[1])) or logits_of(*args))
    assert run_audit(capsys, *words, "--amend", tmp_path / "new")["estimate"]["count"] == 63 and read == [3]


def test_a_fixed_view_excludes_only_true_copies(offline, tmp_path, capsys):
    root = fixed_view(tmp_path / "set", 30)
    shutil.copy(root / "a/0.png", root / "b/again.png")
    found = run_audit(capsys, root, "--json", "--output-dir", tmp_path / "out")
    assert found["copies"] == [[f"{root}/a/0.png", f"{root}/b/again.png"]] and "fixed view" in found["notes"][0]
    assert len((tmp_path / "out/exclude.csv").read_text().splitlines()) == 3
