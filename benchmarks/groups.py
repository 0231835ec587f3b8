"""What finding a set's groups costs, beside decoding its images: python benchmarks/groups.py DATA ..."""

import sys
import tempfile
import time

from timing import ROOT

sys.path.insert(0, str(ROOT))

from itertools import pairwise

import config
from plainfit.data.image_table import USED
from plainfit.data.layouts import read_for_training
from plainfit.job import runtime
from plainfit.runs.run_table import for_new_run
from plainfit.similarity.thumbnails import read_thumbnails

if __name__ == "__main__":
    runtime.start("cpu")
    for data in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as cache:
            cfg = config.parse(["--data", data, "--cache-dir", cache])
            began = time.process_time()
            table = read_for_training(cfg)
            images = sum(len(read_thumbnails(table.images(table.rows(split))).grey) for split in USED)
            marks = [began, time.process_time()]
            for _ in range(2):
                for_new_run(cfg)
                marks.append(time.process_time())
        decoding, first, again = (1000 * (end - start) / images for start, end in pairwise(marks))
        print(
            f"{data}: {images} images. CPU ms each: {decoding:.2f} to decode, {first - decoding:.2f} more to split, "
            f"and {again:.2f} in all from the cache"
        )
