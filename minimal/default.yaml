# Every option of train.py, with its default. Your own file gives only what differs, with or without the headings.
# Every key is also a flag: batch_size is --batch-size 64. A new line here makes a new option, of its default's type.

BaseConfig:
  output_dir: null  # the run folder; null is runs/<name of the data>
  seed: 0  # decides the split, the order, the augmentation and the first weights
  device: auto  # auto (CUDA, then MPS, then CPU), cpu, mps or cuda
  amp: auto  # mixed precision in training: auto (where the device gains from it), true, false, bf16 or fp16
  log_interval: 50  # steps between log lines
  profile: false  # write PROFILE lines to stderr, for analyze_profile.py

DatasetConfig:
  data: null  # a folder of class folders, or train/ and val/ with those
  val_split: null  # the validation folder inside data; null finds val/, valid/ or validation/, and never test/
  workers: null  # loader processes for each training process; null chooses
  img_size: null  # one number, or height and width; null is the model's own
  no_aug: false  # train on the evaluation view: no crops, flips, colour changes or mixing
  scale: [0.35, 1.0]  # range of a random crop's share of the area
  hflip: 0.0  # probability of a left-right flip; 0.5 suits photos whose mirror image keeps its class
  aa: null  # one of timm's policies, such as rand-m9-mstd0.5
  mixup: 0.0  # mixup alpha; 0 is off
  cutmix: 0.0  # cutmix alpha; 0 is off

ModelConfig:
  model: resnet18.a1_in1k  # any name of timm.list_models()
  pretrained: true  # start from the model's published weights

TrainerConfig:
  epochs: 10  # raise it to extend a finished run
  batch_size: 32  # for each process
  opt: adamw  # a timm optimizer: sgd, lamb, lion, ...
  lr: null  # the peak rate; null is 1e-3, which suits adamw and a ResNet. A pretrained transformer needs about 5e-5
  weight_decay: 0.05  # norms and biases are spared
  warmup_epochs: 0.5  # length of the linear warm-up, after which the rate follows a cosine to 0
  smoothing: 0.0  # label smoothing
  clip_grad: null  # largest gradient norm
  ema: false  # evaluate and save a moving average of the weights
  ema_decay: 0.9998  # reached gradually, so that short runs gain too
