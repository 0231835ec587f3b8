# CIFAR-10 from scratch on a GPU, aiming at 94%. NOT YET RUN on a GPU: `make gpu CIFAR=DIR` measures it.
#   python train.py --config configs/cifar10_gpu.yaml --data-download true
ImportConfig:
  TrainerConfig: cifar10.yaml

model_kwargs: { widths: [128, 384, 512] }
epochs: 30
batch_size: 512
translate: 4
weight_decay: 0.1
smoothing: 0.2
validation_batch_size: 1000
