"""An elastic job on three hosts streams shards from an S3 server, and loses two of the hosts.

python benchmarks/cluster.py CIFAR WEED

The hosts and the server are network namespaces, so this needs root and iproute2, and also s3fs. WEED is SeaweedFS's
program. One host is killed while the images are read for the search, and another in the middle of an epoch.
"""

import io
import json
import os
import random
import sys
import tarfile
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

from hosts import ip, kill, make_network, name_of, start_on
from timing import absolute

SHARDS, IMAGES_A_SHARD, EPOCHS = 24, 500, 3
SERVER, HOSTS = 9, (1, 2, 3)
ENVIRONMENT = {
    "AWS_ENDPOINT_URL": f"http://10.77.0.{SERVER}:8333",
    "AWS_ACCESS_KEY_ID": "benchmark",
    "AWS_SECRET_ACCESS_KEY": "benchmark",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_PROXY": "*",
    "no_proxy": "*",
}


def train_and_note_rows() -> None:
    import config
    import train
    from plainfit.data import cache
    from plainfit.errors import reporting_errors

    cache.FREE_DISK_SHARE, compute_loss = 0, train.compute_loss  # as if the pixels did not fit the disk

    def noting(*given: object) -> object:
        request = given[-1].request  # type: ignore[attr-defined]
        with open("rows.jsonl", "a") as file:
            file.write(json.dumps([request.epoch, request.position, request.rows.tolist()]) + "\n")
        return compute_loss(*given)  # type: ignore[arg-type]

    train.compute_loss = noting  # type: ignore[assignment]
    with reporting_errors():
        train.main(config.parse(sys.argv[2:]))


def bytes_served() -> int:
    return json.loads(ip(f"-n {name_of(SERVER)} -s -j link show eth0"))[0]["stats64"]["tx"]["bytes"]


def wait_for(condition: Callable[[], object], work: Path, seconds: int = 240) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            sys.exit("\n".join(log.read_text()[-2500:] for log in sorted(work.glob("*.log"))))
        time.sleep(0.05)


def write_shards(cifar: Path, folder: Path) -> int:
    files = random.Random(0).sample(sorted(cifar.glob("train/*/*")), SHARDS * IMAGES_A_SHARD)
    folder.mkdir()
    for number in range(SHARDS):
        with tarfile.open(folder / f"{number:02}.tar", "w", format=tarfile.USTAR_FORMAT) as shard:
            for key, file in enumerate(files[number::SHARDS]):
                for ending, content in (("cls", file.parent.name.encode()), ("jpg", file.read_bytes())):
                    member = tarfile.TarInfo(f"{key}.{ending}")
                    member.size = len(content)
                    shard.addfile(member, io.BytesIO(content))
    return sum(shard.stat().st_size for shard in folder.iterdir())


def main(cifar: Path, weed: Path, work: Path) -> None:
    os.environ.update(ENVIRONMENT)
    size, rows_file = write_shards(cifar, work / "shards"), work / "rows.jsonl"
    server = f"{weed} server -s3 -ip 10.77.0.{SERVER} -dir {work} -master.telemetry=false -master.volumeSizeLimitMB 99"
    start_on(SERVER, server.split(), work)
    upload = "import s3fs; s3 = s3fs.S3FileSystem(); s3.makedirs('set', True); s3.put('shards/*', 'set/')"
    wait_for(lambda: not start_on(1, [sys.executable, "-c", upload], work).wait(), work, 90)

    began, marks, jobs = time.monotonic(), [bytes_served()], {}
    for host in HOSTS:
        launch = f"{sys.executable} -m torch.distributed.run --nnodes 1:3 --max-restarts 9 --rdzv-backend c10d"
        launch += f" --rdzv-endpoint 10.77.0.1:29400 --local-addr 10.77.0.{host} --rdzv-id benchmark"
        launch += f" --rdzv-conf is_host={host == 1},last_call_timeout=10 {__file__} train"
        flags = "--data s3://set --model resnet10t --pretrained false --img-size 32 --batch-size 64 --workers 0"
        flags += f" --epochs {EPOCHS} --checkpoint-minutes 0.05 --output-dir run --cache-dir cache{host} --device cpu"
        jobs[host] = start_on(host, f"{launch} {flags}".split(), work)

    def lose(host: int, moment: str) -> None:
        kill(host)
        print(f"Killed host {host} {moment}, after {time.monotonic() - began:.0f} s", flush=True)

    wait_for(lambda: len(list(work.glob("cache3/*.piece"))) > 1.4 * SHARDS, work)
    lose(3, "in the search")
    wait_for(rows_file.exists, work)
    marks.append(bytes_served())
    wait_for((work / "run/checkpoint.pth").exists, work)
    lose(2, "in mid-epoch")
    wait_for(lambda: jobs[1].poll() is not None, work)
    marks.append(bytes_served())

    trained = defaultdict[int, dict](dict)  # a step that is repeated after a kill replaces the lost one
    for epoch, position, rows in map(json.loads, rows_file.read_text().splitlines()):
        trained[epoch] |= dict(enumerate(rows, position))
    counts = [json.loads(line)["train_images"] for line in (work / "run/log.txt").read_text().splitlines()]
    is_exact = all(sorted(trained[epoch].values()) == list(range(counts[0])) for epoch in range(1, EPOCHS + 1))
    print(
        *(line for line in (work / "1.log").read_text().splitlines() if "total batch" in line),
        sep="\n",
    )
    print(
        f"Status {jobs[1].returncode} after {time.monotonic() - began:.0f} s. Images in each epoch: {counts}. Each "
        f"once: {is_exact}"
    )
    before, during = ((end - start) / size for start, end in pairwise(marks))
    print(
        f"The shards have {size / 1e6:.1f} MB, and were read {before:.1f} times before the first step, and "
        f"{during:.1f} times after it"
    )


if __name__ == "__main__":
    if sys.argv[1] == "train":
        train_and_note_rows()
    else:
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as network:
            make_network(network, (SERVER, *HOSTS))
            main(absolute(sys.argv[1]), absolute(sys.argv[2]), Path(scratch))
