"""Check a labelled set before training: copies, leaks between splits, suspect labels, odd and unreadable images.

python audit.py photos
python audit.py photos --output-dir audit    # a page with every finding, and CSV files
python train.py --data photos --amend corrections.csv    # the choices that you saved from that page
"""

import argparse
import gc
from collections.abc import Sequence

from plainfit.errors import UserError, reporting_errors
from plainfit.options import arguments
from plainfit.options.options import DEFAULTS, Config, completed, input_files

DATA_OPTIONS = [*arguments.SOURCE_OPTIONS, "train_split", "val_split", "test_path", "class_map"]
DATA_OPTIONS += ["group_column", "group_pattern"]


def parse_args(argv: Sequence[str] | None = None) -> Config:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("data", metavar="DATA", help="a folder, a CSV file, tar shards or torch/<name>")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of a summary")
    parser.add_argument("--output-dir", metavar="DIR", help="write audit.html, exclude.csv and other CSV files")
    parser.add_argument("--model", help="a checkpoint, run folder or timm model to give features; default: DINOv2")
    parser.add_argument("--device", default="auto", help="auto, cpu, mps, cuda or cuda:N")
    arguments.add_extra_import(parser)
    arguments.add_flags(parser.add_argument_group("the data"), DATA_OPTIONS)
    args = parser.parse_args(arguments.with_dashes(argv))
    own = {key: value for key, value in vars(args).items() if key not in DATA_OPTIONS}
    return Config(**DEFAULTS | own | arguments.given_flags(args, DATA_OPTIONS))


if __name__ == "__main__":
    with reporting_errors():
        ARGS = parse_args()
    gc.disable()  # until runtime.start: the imports below make a million objects, and no garbage

import json
from pathlib import Path

from plainfit.audit import checks
from plainfit.audit.findings import as_json, audit_page, summary, write_tables
from plainfit.data import layouts
from plainfit.data.image_table import USED
from plainfit.errors import quoted
from plainfit.files import forget_outputs, write_output
from plainfit.imaging.images import configure_process
from plainfit.job import runtime
from plainfit.job.process import WORLD_SIZE
from plainfit.logs import log
from plainfit.models import loading, models, own_models
from plainfit.models.models import Classifier
from plainfit.privacy import public_name
from plainfit.recipes import zero_shot

MOST_IMAGES = 200_000


def given_backbone(name: str) -> Classifier:
    classifier = loading.for_inference(completed(Config(weights=name, model=None)))
    backbone = models.backbone_of(classifier)
    if backbone is None:
        raise UserError(f"{name} gives no features: that takes a model that ends in one linear layer. Drop --model.")
    return backbone


def main(args: Config) -> None:
    configure_process()
    device = runtime.start(args.device)
    if WORLD_SIZE > 1:
        raise UserError("audit.py uses all cores from one process. Run it without torchrun.")
    table = zero_shot.open_unlabelled(args) if zero_shot.is_unlabelled(args) else layouts.read_for_audit(args)
    if (count := len(table.rows(*USED))) > MOST_IMAGES:
        raise UserError(
            f"{count:,} images is over the audit's limit of {MOST_IMAGES:,}. "
            "Audit some classes at a time with --class-map, or leave files out with --exclude."
        )
    own_models.import_files(args.extra_import)
    backbone = given_backbone(args.model) if args.model else None
    if args.output_dir:
        Path(args.output_dir).mkdir(parents=True, exist_ok=True)
    findings = checks.check_pixels(table, args)
    checks.check_features(findings, backbone, device, args)
    print(json.dumps(as_json(findings)) if args.json else "\n".join(summary(findings)))
    if args.output_dir:
        path = Path(args.output_dir, "audit.html")
        forget_outputs(input_files(args), path.parent)
        write_tables(path.parent, findings)
        write_output(path, audit_page(findings, f"Audit of {public_name(args.data)}", path.parent))
        next_step = "decide on each finding, and save a file for train.py --amend"
        if not findings.has_labels:
            next_step = (
                f"see each finding. To leave those out: train.py --exclude {quoted(path.with_name('exclude.csv'))}"
            )
        log(f"Wrote {path}. Open it to {next_step}.")
    elif not args.json:
        log("Add --output-dir DIR to see each finding, and to correct labels for train.py --amend.")


if __name__ == "__main__":
    with reporting_errors():
        main(ARGS)
