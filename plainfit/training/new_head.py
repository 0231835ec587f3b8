"""Fit a new head on frozen features before fine-tuning.

One forward pass gives a good model already, and fine-tuning then starts without a random head's large gradients.
"""

from dataclasses import replace

import numpy as np
import torch

from plainfit.data.cache import Features
from plainfit.data.image_set import Source, sample_rows
from plainfit.features import class_names, head_fit
from plainfit.features.extraction import features_of
from plainfit.features.head_fit import logistic_regression
from plainfit.job import ranks
from plainfit.logs import log
from plainfit.models import inference, models
from plainfit.models.backbones import traits_of
from plainfit.runs.run_state import Run
from plainfit.scores import label_kinds

IMAGES_PER_CLASS = 2  # with fewer, the fit is no better a start than a random head


def fit_head(run: Run, known: Features | None) -> bool:
    """Sets the head's weights on every rank. Returns False, and says why, where that cannot be done.

    `known` has the features of the training images, if they have been read already."""
    cfg, classifier, source = run.cfg, run.classifier, run.splits.train
    head, backbone = models.linear_head(classifier.model), models.backbone_of(classifier)
    if head is None or backbone is None:
        log(f"No head fit: {models.NO_FEATURES.format(classifier.name)}")
        return False
    if len(source) > cfg.head_fit_images and cfg.head_fit_images < IMAGES_PER_CLASS * len(source.classes):
        log(f"No head fit: head_fit_images is too few for {len(source.classes)} classes")
        return False

    patch_head = getattr(classifier.model, "spots", None)
    if patch_head and patch_head.out_features == len(source.classes) and known is None:
        fit_both_heads(run, source)
        return True

    chosen = sample_rows(source, cfg.head_fit_images, cfg.seed)
    sample = source.subset(chosen)
    if known is None:
        settings = inference.default_settings(classifier, run.device, cfg.validation_batch_size)
        rows, vectors = features_of(backbone, sample, replace(settings, dtype=run.dtype), cfg).readable()
    else:
        rows, vectors = known.subset(chosen).readable()
    if not len(rows):
        log("No head fit: it needs readable images")
        return False

    def regression() -> tuple[torch.Tensor, torch.Tensor]:
        labels = torch.from_numpy(sample.labels[rows])
        class_weights = label_kinds.class_weights(sample, balanced=cfg.balance != "none")
        prior = class_names.prior(cfg, traits_of(classifier.name), sample.subset(rows), vectors)
        return logistic_regression(vectors, labels, class_weights, cfg.head_penalty, prior=prior)

    weight, bias = ranks.on_rank_0(regression)
    if cfg.bce_loss and not cfg.multi_label:  # a softmax ignores a common offset, but a sigmoid needs a class's odds
        bias -= np.log(len(bias) - 1)
    head.load_state_dict({"weight": weight.view_as(head.weight), "bias": bias})
    run.model.load_state_dict(classifier.model.state_dict())  # with ema, that was the head of the average
    return True


def fit_both_heads(run: Run, source: Source) -> None:
    cfg, classifier = run.cfg, run.classifier
    sample = source.subset(sample_rows(source, min(cfg.head_fit_images, head_fit.MOST_IMAGES), cfg.seed))
    settings = inference.default_settings(classifier, run.device, cfg.validation_batch_size)
    found = head_fit.read_patches(classifier, sample, replace(settings, dtype=run.dtype), cfg)
    labels = torch.from_numpy(sample.labels[found.rows])
    class_weights = label_kinds.class_weights(sample, balanced=cfg.balance != "none")
    fitted = ranks.on_rank_0(
        lambda: head_fit.both_heads(found.whole, found.tokens, labels, class_weights, cfg.head_penalty)
    )
    for model in (classifier.model, run.model):
        model.load_state_dict(fitted, strict=False)
