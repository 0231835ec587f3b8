"""A job holds together, and shares its start."""

import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from helpers import (
    ONE_EPOCH,
    TINY,
    Killed,
    assert_same_run,
    history,
    on_call,
    options,
    raising,
    rows_of,
    run,
    saved,
    scene,
    train,
)
from listings import shard, write
from plainfit import errors
from plainfit.data import image_set, shards, shared_work
from plainfit.errors import UserError
from plainfit.similarity import copies, thumbnails
from plainfit.training import loaders
from related import save


def two_ranks(tmp_path, edit, flags, status=0):
    lines = [
        "import config, os, torch, train",
        "from plainfit.errors import reporting_errors",
        "RANK = int(os.environ['RANK'])",
    ]
    ending = ["with reporting_errors():", "    train.main(config.parse())"]
    script = write(tmp_path / "edited.py", *lines, edit, *ending)
    return run(script, f"{TINY} --output-dir {tmp_path / 'out'} {flags}", processes=2, status=status)[1]


@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"SLURM_STEP_NUM_TASKS": "4"}, "do not form a job"), ({"RANK": "1", "WORLD_SIZE": "2"}, "MASTER_ADDR")],
)
def test_processes_that_cannot_meet_stop(data, tmp_path, variables, cause):
    assert cause in run("train.py", f"--data {data} {TINY} --output-dir {tmp_path}", status=1, **variables)[1]


def test_pods_without_local_rank_form_one_job(data, tmp_path):
    script = write(
        tmp_path / "pod.py",
        "import os",
        "del os.environ['LOCAL_RANK']",
        "import config, train",
        "train.main(config.parse())",
    )
    run(script, f"--data {data} {ONE_EPOCH} --output-dir {tmp_path / 'out'}", processes=2)
    assert saved(tmp_path / "out")["training"]["world_size"] == 2


def test_unlike_gpus_take_one_precision(data, tmp_path):
    edit = "from plainfit.job import devices\ndevices.amp_dtype = lambda *_: [torch.bfloat16, torch.float16][RANK]"
    assert "cpu, float16, 2 processes" in two_ranks(tmp_path, edit, f"--data {data} --epochs 1")


def test_unlike_devices_stop(data, tmp_path):
    edit = "from plainfit.job import devices\ndevices.pick_device = lambda _: torch.device(['cpu', 'meta'][RANK])"
    assert "differ in their device" in two_ranks(tmp_path, edit, f"--data {data}", status=1)


def test_whole_lists_of_classes_are_compared(tmp_path):
    for rank in range(2):
        for number in range(24):
            name = "z" if rank and number // 2 == 11 else f"c{number // 2:02}"
            save(scene(number, (16, 16)), tmp_path / f"{rank}/{name}/{number}.png")
    edit = f"import sys\nsys.argv += ['--data', f'{tmp_path}/{{RANK}}']"
    assert "differ in classes" in two_ranks(tmp_path, edit, "", status=1)


def test_other_shards_are_noticed_beside_one_cache(tmp_path):
    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
        for number in range(2):
            shard(str(tmp_path / f"{rank}/{number}.tar"), ["{}.cls", "{}.jpg"], label=f"{{}}{'x' * rank * number}")
    edit = f"import sys\nsys.argv += ['--data', f'{tmp_path}/{{RANK}}']"
    assert "differ in" in two_ranks(tmp_path, edit, "", status=1)


def test_optional_work_that_fails_on_one_rank_is_left_by_all(data, tmp_path):
    edit = "from plainfit.features import unfamiliar\nif RANK: unfamiliar.measure = lambda *_: 1 / 0"
    err = two_ranks(tmp_path, edit, f"--data {data}")
    assert "another process could not do its part" in err and (tmp_path / "out/report.html").exists()


def test_fewer_processes_keep_the_total_batch(data, tmp_path, capsys):
    flags = f"{TINY} --lr-scaling linear --sched constant"
    run("train.py", f"--data {data} {flags} --epochs 1 --output-dir {tmp_path}", processes=2)
    steps = saved(tmp_path)["training"]["progress"]["step"]
    for epochs in (2, 3):
        assert (
            saved(train(data, tmp_path, f"{flags} --epochs {epochs}"))["training"]["progress"]["step"] == epochs * steps
        )
    assert len({line["train_lr"] for line in history(tmp_path)}) == 1 and "stays 16" in capsys.readouterr().err
    assert (
        history(
            train(data, shutil.copytree(tmp_path, tmp_path.with_name("by_hand")), f"{flags} --epochs 4 --batch-size 16")
        )[-1]["train_lr"]
        == 0.04
    )
    err = run("train.py", f"--data {data} {flags} --epochs 4 --output-dir {tmp_path}", processes=3)[1]
    assert "was 16 and is now 24" in err


@pytest.mark.parametrize(("ranks", "batch_size"), [(7, 16), (8, 8), (8, 16)])
def test_after_a_change_each_shard_is_read_about_once(monkeypatch, ranks, batch_size):
    read, rows = Counter(), np.arange(64 * 2500)

    def reader(url):
        for _ in range(2500):
            read["samples"] += 1
            yield "", b"x", ""

    store = shards.Shards(
        list(map(str, range(64))), np.stack([rows // 2500, rows % 2500], 1), np.ones_like(rows), reader
    )
    cfg = options(f"--batch-size {batch_size}")
    monkeypatch.setattr(loaders, "WORLD_SIZE", ranks)
    loader = SimpleNamespace(streams_shards=True, workers=2, cfg=cfg)
    assert loaders.TrainLoader.shard_lanes(loader, [16, 16, 8], True, position=5) == [16, 16, 8]
    lanes = loaders.TrainLoader.shard_lanes(loader, [16, 16, 8], True)
    order = loaders.epoch_order(cfg, image_set.Source("", None, rows % 2, ["a", "b"], None, store), 2, lanes)
    used = [store[row] for request in loaders.plan_batches(cfg, order, 2, 0)[1::2] for row in request.rows.tolist()]
    assert read["samples"] < 1.5 * len(used)


SHARING = """
import sys
from plainfit.data import image_set
from plainfit.similarity import copies, thumbnails
image_set.PIECE_IMAGES, copies.BATCH, thumbnails.MOST_IN_MEMORY, thumbnail = 4, 2, 0, thumbnails.thumbnail
thumbnails.thumbnail = lambda image: print(f"READ {{RANK}}", file=sys.stderr) or thumbnail(image)
sys.argv += ["--cache-dir", f"{folder}/cache{{RANK * {apart}}}"]
"""


@pytest.mark.parametrize("apart", [0, 1], ids=["one machine", "two machines"])
def test_the_ranks_share_the_start_and_find_what_one_finds(tmp_path, apart):
    for number in range(40):
        save(
            scene(number // 2 * 2 if number < 12 else number, (64 + number, 48 + number)),
            tmp_path / f"set/{'ab'[number // 20]}/{number}.png",
        )
    edit, flags = SHARING.format(folder=tmp_path, apart=apart), f"--data {tmp_path / 'set'} --epochs 0"
    err = two_ranks(tmp_path, edit, flags)
    assert err.count("READ 0") == err.count("READ 1") == 20
    train(tmp_path / "set", tmp_path / "alone", f"{TINY} --epochs 0")
    assert rows_of(tmp_path / "out/images.csv") == rows_of(tmp_path / "alone/images.csv")
    shutil.rmtree(tmp_path / "out"), shutil.rmtree(tmp_path / "cache0") if apart else None
    assert "READ" not in two_ranks(tmp_path, edit, flags)  # what one machine has lost, the other sends


def test_a_killed_start_goes_on(data, tmp_path, monkeypatch):
    monkeypatch.setattr(image_set, "PIECE_IMAGES", 5), monkeypatch.setattr(shared_work, "MOST_THREADS", 1)
    flags, thumbnail, read = f"{TINY} --cache-dir {tmp_path / 'cache'}", thumbnails.thumbnail, []
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        on_call(patch, thumbnails, "thumbnail", 33, raising(Killed()))
        train(data, tmp_path / "out", flags)
    monkeypatch.setattr(thumbnails, "thumbnail", lambda image: read.append(image) or thumbnail(image))
    train(data, tmp_path / "out", flags)
    assert 20 <= len(read) <= 30
    assert_same_run(tmp_path / "out", train(data, tmp_path / "afresh", f"{TINY} --cache false"))


@pytest.mark.parametrize("is_given", [False, True])
def test_a_large_set_is_searched_by_regions(monkeypatch, is_given):
    monkeypatch.setattr(copies, "MOST_FOR_ALL_CROPS", 50), monkeypatch.setattr(copies, "REGION_IMAGES", 20)
    pictures = [scene(seed, (96, 96)) for seed in range(120)]
    pictures += [pictures[turn].resize((80, 80)).transpose(turn) for turn in range(7)] + [
        pictures[7].crop((5, 5, 91, 91))
    ]
    held = np.empty(128, object)
    held[:] = [np.asarray(picture) for picture in pictures]
    source = image_set.Source(
        "set", image_set.Names(map(str, range(128))), np.zeros(128, int), ["a"], np.zeros((128, 2)), held
    )
    rows = (np.arange(120), np.arange(120, 128)) if is_given else (np.arange(128),)
    found = copies.find(thumbnails.read_thumbnails(source), *rows)
    assert sorted(map(sorted, found.copies)) == [[turn, 120 + turn] for turn in range(7)]
    assert list(map(sorted, found.lookalikes)) == [[7, 127]]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "out of memory"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "out of memory"),
        ("unable to allocate shared memory(shm) for file </torch_1_2_3>: No space left on device (28)", "/dev/shm"),
        ("OutOfResources: out of resource: shared memory, Required: 131072, Hardware limit: 101376.", None),
    ],
)
def test_the_errors_of_the_gpu_libraries(capsys, text, said):
    with pytest.raises(SystemExit if said else RuntimeError), errors.reporting_errors():
        raise RuntimeError(text)
    assert (said or "") in capsys.readouterr().err


def test_what_cannot_work_is_refused_before_any_work(data, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="not a URL"):
        train(data, "s3://bucket/run")
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UserError, match="compiler"):
        train(data, tmp_path / "out", f"{TINY} --compile true")
    assert not (tmp_path / "out").exists()
