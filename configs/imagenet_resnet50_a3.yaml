# ResNet-50 on ImageNet, after recipe A3 of "ResNet strikes back" (Wightman, Touvron and Jegou, arXiv 2110.00476).
# NOT YET REPRODUCED with these scripts. The paper reports 78.1% top-1 at 224 pixels.
#   torchrun --nproc-per-node 4 train.py --config configs/imagenet_resnet50_a3.yaml --data imagenet
# It trains, and so validates, at 160 pixels. The paper's test setting:
#   python evaluate.py runs/imagenet imagenet/val --img-size 224
model: resnet50
pretrained: false
find_copies: false  # as in the paper, every validation image counts
img_size: 160
crop_pct: 0.95
crop_mode: center

epochs: 100
batch_size: 512  # 2048 in all; with fewer GPUs, make it up with grad_accum_steps
opt: lamb
lr: 8.0e-3
weight_decay: 0.02
warmup_epochs: 5

scale: [0.08, 1.0]
hflip: 0.5
train_interpolation: random
aa: rand-m6-mstd0.5-inc1
mixup: 0.1
cutmix: 1.0
bce_loss: true
bce_target_thresh: 0.2
