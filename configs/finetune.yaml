# Fine-tune a larger pretrained model, for sets of a few thousand images and up.
#   torchrun --nproc-per-node gpu train.py --config configs/finetune.yaml --data photos
model: resnet50.a1_in1k
epochs: 20
lr: 5.0e-4
freeze_bn_stats: false
layer_decay: 0.8  # the early layers' features are general, so they change least
warmup_epochs: 1
smoothing: 0.1
drop_path: 0.05
hflip: 0.5  # set 0 if a mirror image can be of another class
aa: rand-m7-mstd0.5-inc1
reprob: 0.1
ema: true
