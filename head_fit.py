"""Fit a new head on frozen features before fine-tuning.

One forward pass gives a good model already, and fine-tuning then starts without a random head's large gradients.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import inference
import label_kinds
import models
import runtime
import scoring
from cache import Pixels
from config import Config
from models import SIGLIP
from run_folder import Run
from sources import Source

IMAGES_PER_CLASS = 2  # with fewer, the fit is no better a start than a random head
L2_PENALTY = 1.0  # on the summed loss, for features scaled to a mean variance of 1


def sample_rows(source: Source, most: int, seed: int) -> np.ndarray:
    """Up to `most` rows, with the classes in their own proportions and none left out. Adding images changes few."""
    strata = label_kinds.strata(source.labels)
    order = np.lexsort((source.lots(seed), strata))
    counts = np.bincount(strata)
    place_in_class = np.arange(len(source)) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.sort(order[np.argsort(place_in_class / np.repeat(counts, counts), kind="stable")[:most]])


def feature_reader(cfg: Config) -> Callable[..., Pixels]:
    """SigLIP's features are slow to compute, and --model auto or an earlier round may have kept them."""
    if not (cfg.model == SIGLIP and cfg.freeze_backbone):
        return scoring.with_features
    from extras import feature_cache

    return partial(feature_cache.with_features, cfg=cfg)


def logistic_regression(
    features: torch.Tensor,
    labels: torch.Tensor,
    class_weights: torch.Tensor,
    strength: float = 1.0,
    steps: int = 100,
    prior: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """L2-regularised, by L-BFGS. Returns the weight and bias for the features as they came.
    The penalty draws the weight to `prior`, or else to zero."""
    centre = features.mean(0)
    spread = (features - centre).square().mean().sqrt().clamp(min=1e-12)
    scaled = (features - centre) / spread
    start = torch.zeros(len(class_weights), features.shape[1]) if prior is None else prior * spread
    weight = start.clone().requires_grad_()
    bias = torch.zeros(len(class_weights), requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=steps, history_size=10, line_search_fn="strong_wolfe")
    penalty = strength * L2_PENALTY * features.shape[1] / 16

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        misfit = label_kinds.summed_loss(scaled @ weight.T + bias, labels, class_weights)
        total = (misfit + penalty / 2 * (weight - start).square().sum()) / len(labels)
        total.backward()
        return total

    optimizer.step(loss)
    return weight.detach() / spread, bias.detach() - weight.detach() @ centre / spread


def fit_head(run: Run, source: Source, known: Pixels | None = None) -> bool:
    """Sets the head's weights on every rank. Returns False, and says why, where that cannot be done.
    `known` may bring the features of `source`."""
    cfg, classifier = run.cfg, run.classifier
    head, backbone = models.linear_head(classifier.model), models.backbone_of(classifier)
    if head is None or backbone is None:
        runtime.log(f"No head fit: {models.NO_FEATURES.format(classifier.name)}")
        return False
    if len(source) > cfg.head_fit_images and cfg.head_fit_images < IMAGES_PER_CLASS * len(source.classes):
        runtime.log(f"No head fit: head_fit_images is too few for {len(source.classes)} classes")
        return False
    chosen = sample_rows(source, cfg.head_fit_images, cfg.seed)
    sample = source.subset(chosen)
    if known is not None and known.features is not None:
        rows = np.flatnonzero(known.feature_rows[chosen] >= 0)
        vectors = known.features[known.feature_rows[chosen[rows]]]
    else:
        settings = inference.default_settings(classifier, run.device, cfg.validation_batch_size)
        settings.dtype = run.dtype
        pixels = Pixels(sample, classifier.preprocess.evaluation_view)
        rows, vectors = scoring.features_of(backbone, pixels, settings, "Fitting the head")
    if not len(rows):
        runtime.log("No head fit: it needs readable images")
        return False
    labels = torch.from_numpy(sample.labels[rows])
    class_weights = label_kinds.class_weights(sample, balanced=cfg.balance != "none")
    prior = None
    if classifier.name == SIGLIP:
        from extras import class_names

        prior = runtime.on_rank_0(lambda: class_names.prior(cfg, sample.subset(rows), vectors))
    regression = partial(logistic_regression, vectors, labels, class_weights, cfg.head_penalty, prior=prior)
    weight, bias = runtime.on_rank_0(regression)
    if cfg.bce_loss and not cfg.multi_label:  # a softmax ignores a common offset, but a sigmoid needs a class's odds
        bias -= np.log(len(bias) - 1)
    head.load_state_dict({"weight": weight.view_as(head.weight), "bias": bias})
    run.model.load_state_dict(classifier.model.state_dict())  # with ema, that was the head of the average
    return True
