"""Store with a model what `predict.py --unfamiliar` needs: features of its training images, and a threshold.

python unfamiliar.py runs/pets                  # train.py does this itself; older runs need it once
python unfamiliar.py runs/pets --data photos    # if the images have moved
"""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from plainfit.errors import UserError, reporting_errors
from plainfit.features import unfamiliar
from plainfit.imaging import images
from plainfit.job import ranks, runtime
from plainfit.logs import log
from plainfit.models import checkpoint, models, own_models
from plainfit.options import arguments
from plainfit.options.options import Config, completed
from plainfit.runs import run_table


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weights", metavar="MODEL", help="a run folder, or one of its checkpoints")
    parser.add_argument("--data", help="as given to train.py; default: where the images were then")
    parser.add_argument("--device", default="auto", help="auto, cpu, mps, cuda or cuda:N")
    arguments.add_extra_import(parser)
    args = parser.parse_args(argv)
    own_models.import_files(args.extra_import)
    images.configure_process()
    device = runtime.start(args.device)
    classifier, content = checkpoint.load(args.weights), checkpoint.read(args.weights)
    try:
        splits = run_table.for_model(args.weights, classifier.trained_with, args.data)
    except UserError as error:
        raise UserError(f"this needs the model's training images: give --data ({error})") from None
    cfg = completed(Config(), data=splits.train.location)
    content["familiar"] = unfamiliar.measure(classifier, splits, unfamiliar.MOST_IMAGES, device, cfg)
    if content["familiar"] is None:
        raise UserError(models.NO_FEATURES.format(classifier.name))
    path = Path(args.weights, "best.pth") if os.path.isdir(args.weights) else Path(args.weights)
    ranks.on_rank_0(lambda: checkpoint.save(content, path))
    log(f"{path} now holds the features of {len(content['familiar']['features'])} training images")


if __name__ == "__main__":
    with reporting_errors():
        main()
