# CIFAR-10 from scratch on a CPU, in minutes. docs/performance.md has the figures.
#   python train.py --config configs/cifar10.yaml --data-download true
data: torch/cifar10  # or --data with a folder of the images
model: plainnet
pretrained: false

img_size: 32
crop_pct: 1.0
scale: [1.0, 1.0]  # no random crop: the images are only shifted and flipped
ratio: [1.0, 1.0]
translate: 1
hflip: 0.5
find_copies: false  # as in published results, every test image counts
val_fraction: 0.02  # the test images are scored once, at the end

epochs: 5
batch_size: 128
opt: muon
lr: 0.01
weight_decay: 0.2
warmup_epochs: 0.2
smoothing: 0.1
ema: true  # gives a good model while the learning rate is still high
