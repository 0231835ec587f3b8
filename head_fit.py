"""Fit a new head on frozen features before fine-tuning.

One forward pass gives a good model already, and fine-tuning then starts without a random head's large gradients.
"""

import copy
from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import inference
import runtime
from cache import Pixels
from run_folder import Run
from sources import Source

IMAGES_PER_CLASS = 2  # with fewer, the fit is no better a start than a random head
L2_PENALTY = 1.0  # on the summed loss, for features scaled to a mean variance of 1


def sample_rows(source: Source, most: int, seed: int) -> np.ndarray:
    """Up to `most` rows, with the classes in their own proportions and none left out."""
    order = np.random.default_rng([seed, 0, 1]).permutation(len(source))
    order = order[np.argsort(source.labels[order], kind="stable")]
    counts = source.counts()
    place_in_class = np.arange(len(source)) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.sort(order[np.argsort(place_in_class / np.repeat(counts, counts), kind="stable")[:most]])


def logistic_regression(
    features: torch.Tensor, labels: torch.Tensor, class_weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """L2-regularised, by L-BFGS. Returns the weight and bias for the features as they came."""
    centre = features.mean(0)
    spread = (features - centre).square().mean().sqrt().clamp(min=1e-12)
    scaled = (features - centre) / spread
    weight = torch.zeros(len(class_weights), features.shape[1], requires_grad=True)
    bias = torch.zeros(len(class_weights), requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=100, history_size=10, line_search_fn="strong_wolfe")
    penalty = L2_PENALTY * features.shape[1] / 16

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        misfit = functional.cross_entropy(scaled @ weight.T + bias, labels, class_weights, reduction="sum")
        total = (misfit + penalty / 2 * weight.square().sum()) / len(labels)
        total.backward()
        return total

    optimizer.step(loss)
    return weight.detach() / spread, bias.detach() - weight.detach() @ centre / spread


def fit_head(run: Run, source: Source) -> bool:
    """Sets the head's weights on every rank. Returns False, and says why, where that cannot be done."""
    cfg, classifier = run.cfg, run.classifier
    settings = inference.default_settings(classifier, run.device, cfg.validation_batch_size)
    settings.dtype = run.dtype
    head = getattr(classifier.model, "get_classifier", lambda: None)()
    if not isinstance(head, nn.Linear) or head.bias is None:
        runtime.log(f"No head fit: the head of {classifier.name} is not one linear layer")
        return False
    if len(source) > cfg.head_fit_images and cfg.head_fit_images < IMAGES_PER_CLASS * len(source.classes):
        runtime.log(f"No head fit: head_fit_images is too few for {len(source.classes)} classes")
        return False
    sample = source.subset(sample_rows(source, cfg.head_fit_images, cfg.seed))
    backbone = copy.deepcopy(classifier.model)
    backbone.set_submodule(next(name for name, part in classifier.model.named_modules() if part is head), nn.Identity())
    extractor = inference.optimized(replace(classifier, model=backbone), settings.device)
    pixels = Pixels(sample, classifier.preprocess.evaluation_view)
    batches = inference.own_batches(len(sample), settings.batch_size)
    results = inference.run(extractor, batches, pixels.__getitem__, settings)
    found = [
        (result.logits.cpu(), [row for row in result.keys if row not in result.errors])
        for result in runtime.progress_bar(
            "Fitting the head", len(sample) // settings.batch_size // runtime.WORLD_SIZE, results
        )
        if result.pixels
    ]
    found = [part for parts in runtime.gather(found) for part in parts]
    if not found or found[0][0].ndim != 2:
        runtime.log("No head fit: it needs readable images, and one feature vector for each")
        return False
    labels = torch.from_numpy(sample.labels[[row for _, rows in found for row in rows]])
    class_weights = torch.ones(len(source.classes)) if cfg.balance == "none" else sample.class_weights()
    weight, bias = runtime.on_rank_0(
        lambda: logistic_regression(torch.cat([features for features, _ in found]), labels, class_weights)
    )
    if cfg.bce_loss:  # a softmax ignores a common offset, but a sigmoid should start at the odds of a class
        bias -= np.log(len(bias) - 1)
    head.load_state_dict({"weight": weight, "bias": bias})
    run.model.load_state_dict(classifier.model.state_dict())  # with ema, that was the head of the average
    return True
