"""The one path from images to logits, and its use from Python."""

from itertools import count, islice

import numpy as np
import pytest
import torch

from plainfit.models import checkpoint, inference


def test_inference_reads_only_a_little_ahead(trained):
    classifier, numbers = checkpoint.load(trained), count()
    settings = inference.Settings(torch.device("cpu"), batch_size=4, threads=2)
    results = inference.run(
        classifier, inference.batched(numbers, 4), lambda _: np.zeros((16, 16, 3), np.uint8), settings
    )
    assert [result.keys[0] for result in islice(results, 3)] == [0, 4, 8] and next(numbers) <= 24
    results.close()


def test_a_batch_that_does_not_fit_is_halved(trained, data):
    classifier, paths, sizes = checkpoint.load(trained), sorted(data.glob("*/*/*")), []
    expected = classifier.probabilities(paths)

    def too_small(_model, inputs):
        sizes.append(len(inputs[0]))
        if sizes[-1] > 20:
            raise torch.OutOfMemoryError("CUDA out of memory")

    classifier.model.register_forward_pre_hook(too_small)
    assert classifier.probabilities(paths) == pytest.approx(expected, abs=1e-5) and sizes == [60, 30, 15, 15, 15, 15]
