"""What a class's name says about its images. With a backbone that reads text, the names alone make a linear head."""

import re

import numpy as np
import torch
from torch import Tensor

from plainfit.data.cache_folder import remembered
from plainfit.data.image_set import Source
from plainfit.errors import UserError
from plainfit.features import head_fit
from plainfit.logs import say_once
from plainfit.models import hub
from plainfit.models.backbones import Backbone
from plainfit.options.options import Config
from plainfit.tables.class_lists import class_lines

# On the cosine. Names alone suit 100, but beside labels that costs up to 13 points where the names mean little.
WEIGHTS = (0, 15, 30, 60)
MOST_JUDGES = 1000  # images that choose among those


def texts_of(cfg: Config, classes: list[str]) -> list[str]:
    described = dict(class_lines(cfg.class_map, classes)) if cfg.class_map else {}
    return [f"a photo of {re.sub(r'[-_]+', ' ', described.get(name) or name).lower()}" for name in classes]


def text_vectors(cfg: Config, backbone: Backbone, classes: list[str]) -> Tensor:
    texts, embed_texts = texts_of(cfg, classes), backbone.embed_texts
    assert embed_texts is not None
    with hub.offline_without_hub(True):
        try:
            return torch.tensor(remembered(cfg, (backbone.repository, texts), lambda: embed_texts(texts).tolist()))
        except UserError as error:
            hub.refuse_full_disk(error)
            raise


def as_head(texts: Tensor, features: Tensor) -> Tensor:
    """The weight of a head that gives the cosine to each text. It divides by the mean length of the features and not
    by each one's own, which differs by about 5%, so that it stays linear."""
    return texts / features.norm(dim=1).mean()


def prior(cfg: Config, backbone: Backbone, sample: Source, features: Tensor) -> Tensor | None:
    """That head, weighted as far as images support it that the labels' own head has not seen.

    None if the backbone cannot read the names."""
    if backbone.embed_texts is None:
        return None
    try:
        head = as_head(text_vectors(cfg, backbone, sample.classes), features)
    except UserError as error:
        say_once(f"Note: the class names are not used as a hint, as {error}")
        return None
    rows = np.sort(np.argsort(sample.sort_keys(cfg.seed))[:MOST_JUDGES])
    judges, features = sample.subset(rows), features[rows]
    scores, labels = head_fit.held_out_scores(judges, features, features), torch.from_numpy(judges.labels)
    cosines = (features - features.mean(0)) @ head.T
    weight = min(
        WEIGHTS, key=lambda weight: min(head_fit.losses_by_logit_scale(scores, labels, weight * cosines).values())
    )
    say_once(f"  The meaning of the class names {'helps' if weight else 'does not help'} with these images")
    return weight * head
