"""Folding BatchNorm into convolutions."""

import torch

from plainfit.models import checkpoint, models


def test_folding_for_validation_leaves_the_model_alone(trained):
    classifier, pixels = checkpoint.load(trained), torch.randint(256, (2, 16, 16, 3), dtype=torch.uint8)
    before = {name: tensor.clone() for name, tensor in classifier.model.state_dict().items()}
    quick = models.optimized(classifier, torch.device("cpu"), share_weights=True)
    assert sum(isinstance(module, torch.nn.BatchNorm2d) for module in quick.model.modules()) == 2  # after a pooling
    torch.testing.assert_close(quick.logits(pixels), classifier.logits(pixels), atol=1e-4, rtol=0)
    torch.testing.assert_close(classifier.model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.requires_grad for weight in classifier.model.parameters())


def test_a_convolution_with_a_second_reader_is_not_folded():
    class Forked(torch.nn.Sequential):
        def forward(self, x):
            shared = self[0](x)
            return self[3](self[2](self[1](shared) + shared))

    model = Forked(*(layer for _ in range(2) for layer in (torch.nn.Conv2d(3, 3, 1), torch.nn.BatchNorm2d(3))))
    assert models.conv_bn_pairs(model.eval().requires_grad_(False), torch.zeros(1, 3, 4, 4)) == [("2", "3")]
