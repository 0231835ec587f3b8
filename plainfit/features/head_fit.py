"""Fit a linear head on frozen features, by logistic regression."""

import torch

from plainfit.scores import label_kinds

L2_PENALTY = 1.0  # on the summed loss, for features scaled to a mean variance of 1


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
