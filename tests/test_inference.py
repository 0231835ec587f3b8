"""The one path from images to logits, and its use from Python."""

import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, islice

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import checkpoint
import classifiers
import inference
from helpers import (
    TINY,
    predict,
    train,
)
from images import UnreadableImage


def test_inference_reads_only_a_little_ahead(trained):
    classifier, numbers = checkpoint.load(trained), count()
    settings = inference.Settings(torch.device("cpu"), batch_size=4, threads=2)
    results = inference.run(
        classifier, inference.batched(numbers, 4), lambda _: np.zeros((16, 16, 3), np.uint8), settings
    )
    assert [result.keys[0] for result in islice(results, 3)] == [0, 4, 8] and next(numbers) <= 24
    results.close()


def test_every_form_of_an_image_gets_predicts_answer(trained, tmp_path, capsys):
    path = tmp_path / "large.jpg"  # large enough to be decoded at a reduced size
    Image.fromarray(np.random.default_rng(0).integers(256, size=(300, 400, 3), dtype=np.uint8)).save(path)
    row, model = predict(capsys, trained, path)[1][0], classifiers.for_application(trained, "cpu", {})
    forms = [path, str(path), path.read_bytes(), Image.open(path), io.BytesIO(path.read_bytes())]
    for answer in [*model.predict(forms), *map(model.predict, forms)]:
        assert answer == (row["label"], pytest.approx(row["probability"], abs=2e-6))
    assert model.predict(np.asarray(Image.open(path)))[1] == pytest.approx(row["probability"], abs=0.02)
    assert model.probabilities(forms).shape == (5, 3) and model.predict([]) == []
    with pytest.raises(UnreadableImage, match=r"item 1 of the list \(gone.png\)"):
        model.predict([path, "gone.png"])


def test_folding_for_validation_leaves_the_model_alone(trained):
    classifier, pixels = checkpoint.load(trained), torch.randint(256, (2, 16, 16, 3), dtype=torch.uint8)
    before = {name: tensor.clone() for name, tensor in classifier.model.state_dict().items()}
    quick = inference.optimized(classifier, torch.device("cpu"), share_weights=True)
    assert sum(isinstance(module, torch.nn.BatchNorm2d) for module in quick.model.modules()) == 2  # after a pooling
    torch.testing.assert_close(quick.logits(pixels), classifier.logits(pixels), atol=1e-4, rtol=0)
    torch.testing.assert_close(classifier.model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.requires_grad for weight in classifier.model.parameters())


def test_validation_batch_size_reaches_the_model(data, tmp_path, monkeypatch):
    sizes, logits_of = [], inference.logits_of

    def watched(classifier, pixels, settings):
        sizes.append(len(pixels))
        return logits_of(classifier, pixels, settings)

    monkeypatch.setattr(inference, "logits_of", watched)
    train(data, tmp_path, f"{TINY} --epochs 1 --validation-batch-size 4")
    assert sorted(sizes[:4]) == [3, 4, 4, 4] and max(sizes) == 4


def test_a_model_that_goes_on_after_its_head_has_no_features(trained):
    classifier = checkpoint.load(trained)
    assert inference.backbone_of(classifier) is not None
    classifier.model.register_forward_hook(lambda _model, _inputs, logits: logits.tanh())
    assert inference.backbone_of(classifier) is None


@pytest.mark.parametrize("one", [np.zeros((40, 48, 3), np.uint8), np.zeros((40, 48), np.uint8), io.BytesIO(b"a\nb")])
def test_one_image_is_no_list(trained, one):
    with pytest.raises(TypeError, match="expected a list"):
        checkpoint.load(trained).probabilities(one)
    assert checkpoint.load(trained).probabilities(np.zeros((5, 40, 48, 3), np.uint8)).shape == (5, 3)


def test_loading_and_predicting_leave_other_threads_alone(trained, data, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    paths, own_model = sorted(data.glob("val/*/*")), torch.nn.Linear(2, 2)
    expected, state = checkpoint.load(trained).probabilities(paths), torch.get_rng_state()

    def serve(_):
        return classifiers.for_application(trained, "cpu", {}).probabilities(paths)

    with ThreadPoolExecutor(4) as pool:
        answers = [pool.submit(serve, number) for number in range(8)]
        while not all(answer.done() for answer in answers):
            assert own_model(torch.ones(2)).shape == (2,)
    assert all(answer.result() == pytest.approx(expected, abs=1e-4) for answer in answers)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == 2
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet", "test_nfnet"])
def test_building_a_model_can_leave_the_generator_alone(name):
    state = torch.get_rng_state()
    with classifiers.OwnGenerator():
        timm.create_model(name)
    assert torch.equal(state, torch.get_rng_state())


def test_a_convolution_with_a_second_reader_is_not_folded():
    class Forked(torch.nn.Sequential):
        def forward(self, x):
            shared = self[0](x)
            return self[3](self[2](self[1](shared) + shared))

    model = Forked(*(layer for _ in range(2) for layer in (torch.nn.Conv2d(3, 3, 1), torch.nn.BatchNorm2d(3))))
    assert inference.conv_bn_pairs(model.eval().requires_grad_(False), torch.zeros(1, 3, 4, 4)) == [("2", "3")]


def test_a_batch_that_does_not_fit_is_halved(trained, data):
    classifier, paths, sizes = checkpoint.load(trained), sorted(data.glob("*/*/*")), []
    expected = classifier.probabilities(paths)

    def too_small(_model, inputs):
        sizes.append(len(inputs[0]))
        if sizes[-1] > 20:
            raise torch.OutOfMemoryError("CUDA out of memory")

    classifier.model.register_forward_pre_hook(too_small)
    assert classifier.probabilities(paths) == pytest.approx(expected, abs=1e-5) and sizes == [60, 30, 15, 15, 15, 15]
