# Train the head alone. Quick, and hard to overfit: for a few images a class.
#   python train.py --config configs/frozen.yaml --data photos
freeze_backbone: true
epochs: 3  # the head fit before the first epoch does most of the work
lr: 1.0e-3
scale: [0.6, 1.0]
hflip: 0.5  # set 0 if a mirror image can be of another class
