"""No output holds a secret, and what people pass on names no home folder."""

import os
import stat
import sys
from functools import partial

import pytest
import webdataset

import audit
import config as config_script
import train as train_script
from helpers import ONE_EPOCH, TINY, draw_set, evaluate, history, options, predict, run_export, train
from listings import write
from plainfit.errors import UserError, optional_import
from plainfit.privacy import public_name, with_home, without_home


@pytest.mark.parametrize(
    ("location", "shown"),
    [
        ("pipe:curl -H 'Authorization: Bearer abc' https://host/x/train-{0..9}.tar", "hidden:train-{0..9}.tar"),
        ("pipe:TOKEN=abc.tar fetch", "hidden:shard.tar"),
        ("https://user:abc@host/train-0.tgz", "hidden:train-0.tgz"),
        ("https://host/train-0.tar?signature=abc", "hidden:train-0.tar"),
        ("https://host/train-0.tar", "https://host/train-0.tar"),
        ("C:/photos/what?.tar", "C:/photos/what?.tar"),
    ],
)
def test_what_is_left_of_a_location(location, shown):
    assert public_name(location) == shown


def test_only_the_home_folder_itself_is_hidden(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann")
    assert (
        without_home("/home/ann/a, /home/anna/b, /mnt/home/ann, x:/home/ann") == "~/a, /home/anna/b, /mnt/home/ann, x:~"
    )
    assert [with_home(text) for text in ("~/a", "local-dir:~/a", "a~/b")] == [
        "/home/ann/a",
        "local-dir:/home/ann/a",
        "a~/b",
    ]


def test_no_output_holds_a_command_or_a_variables_value(data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with webdataset.TarWriter("shard.tar") as shard:
        for path in sorted(data.glob("train/*/*"), key=lambda path: path.name[-6:]):
            shard.write({"__key__": path.stem, "png": path.read_bytes(), "cls": path.parent.name.encode()})
    location, config = "pipe:TOKEN=s3cret cat shard.tar", write("x.yaml", "ExtraEnv: {KEY: s3cret}")
    train_script.main(options(f"{ONE_EPOCH} --config {config} --cache-dir cache", location))
    assert "s3cret" not in capsys.readouterr().err
    evaluate(capsys, "runs/shard", location, "--output-dir", "scores")
    outputs = [path for path in tmp_path.glob("*/**/*") if path.is_file()]
    assert len(outputs) > 10 and [path for path in outputs if b"s3cret" in path.read_bytes()] == []

    with pytest.raises(UserError, match="was not stored"):
        train_script.main(config_script.parse(["--config", "runs/shard/config.yaml"]))
    assert len(history(train(location.replace("s3cret", "renewed"), tmp_path / "runs/shard", TINY))) == 2


def test_what_people_pass_on_names_no_home_folder(tmp_path, monkeypatch, capsys):
    home = tmp_path / "someone"
    monkeypatch.setenv("HOME", str(home))
    data, fixes = draw_set(home / "photos", 10), write(home / "fixes.csv", "path,label", "photos/red/red0_0.png,blue")
    (data / "red/broken.png").touch()
    out = train(data, home / "run", f"{ONE_EPOCH} --amend {fixes} --test-path {draw_set(home / 'new', 2, seed=4)}")
    run_export(out, home / "model.onnx", "--int8")  # it finds the training images again
    evaluate(capsys, out, home / "new", "--output-dir", home / "scores")
    predict(capsys, out, home / "new", "--review", home / "review.html")
    audit.main(audit.parse_args([str(data), "--model", str(out), "--output-dir", str(tmp_path / "audit")]))
    passed_on = [out / "best.pth", home / "model.onnx", *tmp_path.rglob("*.html")]
    assert len(passed_on) == 6 and [path for path in passed_on if b"someone" in path.read_bytes()] == []
    assert 'href="./new/red/red4_0.png"' in (home / "review.html").read_text()
    table = write(tmp_path / "labels.csv", "path,label", "~/new/red/red4_0.png,red")  # as that page saves it
    assert evaluate(capsys, out, table)["count"] == 1


@pytest.mark.skipif(sys.platform == "win32", reason="no permission bits")
def test_the_cache_is_for_its_owner_alone(trained, data, tmp_path, request):
    request.addfinalizer(partial(os.umask, os.umask(0o022)))
    (tmp_path / "shared").mkdir()
    train(data, tmp_path / "out", f"{ONE_EPOCH} --cache-dir {tmp_path / 'shared'}")
    audit.main(audit.parse_args([str(data), "--model", str(trained), "--cache-dir", str(tmp_path / "shared")]))
    entries = [path for path in (tmp_path / "shared").iterdir() if path.suffix != ".lock"]
    assert {path.suffix for path in entries} == {".pixels", ".index", ".features", ".piece"}
    assert {stat.S_IMODE(path.stat().st_mode) for path in entries} == {0o600}


def test_onnx_runtime_reports_to_nobody_unless_the_user_says_so(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    for expected in "10":
        optional_import("onnxruntime", "onnxruntime")
        assert os.environ["ORT_DISABLE_TELEMETRY"] == expected
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
