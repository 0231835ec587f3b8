# Fashion-MNIST from scratch on a CPU. docs/performance.md has the figures.
#   python train.py --config configs/fashion_mnist.yaml --data-download true
ImportConfig:
  TrainerConfig: cifar10.yaml  # the same small model and optimizer

data: torch/fashion_mnist
val_fraction: 0.05
img_size: 28
in_chans: 1
mean: 0.286
std: 0.353
epochs: 6
