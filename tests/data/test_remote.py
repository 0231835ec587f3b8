"""Shards where they lie: Parquet, buckets, servers and commands, and streams that break."""

import base64
import http.server
import json
import shutil
import tarfile
import threading
from contextlib import contextmanager
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers import TINY, assert_same_run, evaluate, history, open_source, options, rows_of, saved, splits_of, train
from listings import parts, shard, write
from plainfit.data import remote, shards
from plainfit.errors import UserError

pytestmark = pytest.mark.usefixtures("in_own_folder")
NAMES = ["red", "green", "blue"]


def as_parquet(file, paths, labelled=True, **more):
    features = {"image": {"_type": "Image"}, "label": {"names": NAMES, "_type": "ClassLabel"}}
    columns = {
        "image": [{"bytes": path.read_bytes(), "path": path.name} for path in paths],
        "label": [NAMES.index(path.parent.name) if labelled else -1 for path in paths],
    }
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    table = pa.table(columns | more, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, file, row_group_size=7)


@pytest.fixture
def hub_set(data):
    paths = sorted(data.glob("train/*/*"), key=lambda path: path.stem.split("_")[1])
    as_parquet("set/data/train-00000-of-00002.parquet", paths[:20])
    as_parquet("set/data/train-00001-of-00002.parquet", paths[20:])
    as_parquet("set/data/validation-00000-of-00001.parquet", sorted(data.glob("val/*/*")))
    as_parquet("set/data/test-00000-of-00001.parquet", paths[:5], labelled=False)
    write("set/README.md", "A data set")
    return "set"


@pytest.mark.parametrize("flags", ["", "--cache false"])
def test_a_set_from_the_hub_trains_by_its_names_and_splits(hub_set, data, capsys, flags):
    out = train(hub_set, Path("out"), f"{TINY} --epochs 4 {flags}")
    assert saved(out)["classes"] == sorted(NAMES) and history(out)[-1]["train_images"] == 45
    assert evaluate(capsys, out, hub_set)["confusion"] == evaluate(capsys, out, data)["confusion"]
    assert history(out)[-1]["test_top1"] == 100 and not (out / "test.json").exists()


def test_a_bucket_gives_the_run_of_a_disk(hub_set):
    fsspec.filesystem("memory").put(hub_set, "/bucket/set", recursive=True)
    assert_same_run(train(hub_set, Path("disk")), train("memory://bucket/set", Path("bucket")))
    assert rows_of("bucket/images.csv")[0]["path"].startswith("memory://")
    with pytest.raises(UserError, match="is not there"):
        parts("memory://bucket/none.tar")


def test_the_held_out_rows_of_a_parquet_file_can_be_evaluated(data, capsys):
    as_parquet("all.parquet", sorted(data.glob("train/*/*")), shade=["dark", "light", "dark"] * 15)
    out = train("all.parquet", Path("out"))
    assert evaluate(capsys, out, out / "val_split.csv")["count"] == 9
    assert open_source("all.parquet", options("--label-column shade")).classes == ["dark", "light"]
    with pytest.raises(UserError, match="Choose among label, shade"):
        open_source("all.parquet", options("--label-column colour"))
    Path("cut.parquet").write_bytes(Path("all.parquet").read_bytes()[:-100])
    with pytest.raises(UserError, match=r"cannot read the shard .*cut\.parquet"):
        parts("cut.parquet")


def test_parquet_columns_and_file_names_as_people_write_them(data):
    paths = sorted(data.glob("train/*/*"))
    as_parquet("set/pets_train_0.parquet", paths, patient_id=[f"p/{row // 5}" for row in range(45)], tags=[["a"]] * 45)
    as_parquet("set/pets_test_0.parquet", sorted(data.glob("val/*/*")))
    splits = splits_of("set")
    assert len(splits.test) == 15 and len(set(splits.table.group[splits.table.rows("val")])) * 5 == len(splits.val)
    with pytest.raises(UserError, match="holds lists"):
        parts("set", "--label-column tags")
    write("flat/labels.csv", "path,label", *(f"{path.name},{path.parent.name}" for path in paths))
    flat = [shutil.copy(path, "flat") for path in paths]
    shutil.copy("set/pets_test_0.parquet", "flat/metadata.parquet")
    assert len(parts("flat").train) == len(flat)


@contextmanager
def server(content, mishaps):
    release = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            mishap = mishaps.pop(0) if mishaps else None
            is_known = self.headers["Authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()
            self.send_response(503 if mishap == "busy" else 200 if is_known else 401)
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if mishap else content)
            if mishap == "stall":
                release.wait(10)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://me:p%40ss@127.0.0.1:{listening.server_port}/x.tar"
        release.set(), listening.shutdown()


def test_a_stream_that_drops_or_stalls_is_opened_again(monkeypatch):
    monkeypatch.setattr(remote, "STALL_SECONDS", 0.5)
    whole = Path(shard("x.tar", ["{}.cls", "{}.jpg"])).read_bytes()
    expected = [sample[1:] for sample in shards.stream("x.tar")]
    with server(whole, ["drop", "stall", "busy"]) as url:
        assert [sample[1:] for sample in shards.stream(url)] == expected
    with server(whole, ["drop"] * 4) as url, pytest.raises(UserError, match="incomplete") as refusal:
        list(shards.stream(url))
    assert "p%40ss" not in str(refusal.value)
    stalling = "pipe:if mkdir first 2>/dev/null; then head -c 5000 x.tar; exec sleep 2; fi; cat x.tar"
    assert [sample[1:] for sample in shards.stream(stalling)] == expected


def test_an_unsorted_tar_is_named_as_one(data):
    with tarfile.open("x.tar", "w") as archive:
        for name in ("0.png", "1.png", "0.cls", "1.cls"):
            archive.add(write("label", "red") if "cls" in name else data / "val/red/red1_0.png", name)
    with pytest.raises(UserError, match="tar --sort=name"):
        parts("x.tar")


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("a{08..10}", "a08 a09 a10"),
        ("{9..10}-{x,y}", "9-x 9-y 10-x 10-y"),
        ("{2..1}{a}", "2{a} 1{a}"),
        ("${a,b}", "${a,b}"),
        ("{t{0..4..2},v{a..b}}", "t0 t2 t4 va vb"),
    ],
)
def test_braces_expand_as_in_a_shell(pattern, names):
    assert remote.without_braces(pattern) == names.split()
