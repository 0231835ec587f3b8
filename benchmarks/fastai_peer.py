"""fastai's default recipe on the same ResNet-18. fastai is installed apart from the project, and put on PYTHONPATH.

fastai_peer.py EPOCHS TRAIN_FOLDER TEST_FOLDER [BATCH_SIZE]
fastai_peer.py EPOCHS TRAIN.csv TEST.csv        # columns path and labels, joined by |
"""

import sys
from pathlib import Path

import pandas
import torch
from fastai.vision import all as fastai
from sklearn.metrics import average_precision_score


def main(epochs: int, train: Path, test: Path, batch_size: int = 64) -> None:
    fastai.set_seed(0)
    same = {"valid_pct": 0.2, "seed": 0, "item_tfms": fastai.Resize(224), "num_workers": 0, "bs": batch_size}
    if train.is_dir():
        loaders = fastai.ImageDataLoaders.from_folder(train, **same)
        unseen = fastai.get_image_files(test)
    else:
        loaders = fastai.ImageDataLoaders.from_df(pandas.read_csv(train), path="/", label_delim="|", **same)
        unseen = pandas.read_csv(test)
    learner = fastai.vision_learner(loaders, "resnet18.a1_in1k")
    learner.model.to(memory_format=torch.channels_last)
    if torch.cpu._is_avx512_bf16_supported():  # as plainfit does; fastai's own to_bf16 is for CUDA
        in_bfloat16 = torch.autocast("cpu", torch.bfloat16)(learner.model.forward)
        learner.model.forward = lambda inputs: in_bfloat16(inputs).float()
    with learner.no_bar():
        learner.fine_tune(epochs)
        probabilities, truth = learner.get_preds(dl=loaders.test_dl(unseen, with_labels=True, num_workers=0))
    if train.is_dir():
        print(f"Test set  top-1: {100 * float((probabilities.argmax(1) == truth).float().mean()):.2f}%")
    else:
        present = truth.sum(0) > 0
        print(f"Test set  mAP: {100 * average_precision_score(truth[:, present], probabilities[:, present]):.2f}%")


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), *map(int, sys.argv[4:]))
