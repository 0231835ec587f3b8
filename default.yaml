# Every option of train.py, with its default. Your own file gives only what differs, with or without the headings.
# Every key is also a flag: batch_size is --batch-size 64. Later wins: defaults, imported files, your file, flags.

ImportConfig: {}  # another YAML file, or one for each section; relative to the file that names it
ExtraImport: []  # Python files that register models of your own; likewise relative. As a flag: --extra-import FILE
ExtraPath: []  # folders added to sys.path, relative to the file that names them
ExtraEnv: {}  # environment variables, set before torch is imported

BaseConfig:
  output_dir: null  # the run folder; null is runs/<name of the data>
  seed: 0  # decides the split, the order, the augmentation and the first weights
  device: auto  # auto (CUDA, then MPS, then CPU), cpu, mps, cuda or cuda:N
  amp: auto  # mixed precision in training: auto (where the device gains from it), true, false, bf16 or fp16
  compile: false  # train through torch.compile
  deterministic: false  # on CUDA, use only repeatable kernels, so that a resume is bit-identical
  log_interval: 50  # steps between log lines
  checkpoint_freq: 0  # keep checkpointNNNN.pth after every this many epochs; 0 keeps none
  checkpoint_minutes: 10.0  # minutes between saves of checkpoint.pth in mid-epoch
  use_tsboard: false  # write TensorBoard scalars to <output_dir>/tensorboard
  profile: false  # write PROFILE lines to stderr, for analyze_profile.py
  trace_steps: null  # first and last step to record with torch.profiler, into <output_dir>/traces
  preview: null  # save one augmented batch as this picture file, and exit

DatasetConfig:
  data: null  # a folder, a CSV file (also a run's images.csv), tar shards ('train-{000..099}.tar') or torch/<name>
  train_split: null  # the training part, inside data or as a path; null finds train/
  val_split: null  # the validation part, inside data or as a path; null finds val/, valid/ or validation/
  val_fraction: 0.2  # share of each class held out when there is no validation part; 0 trains on everything
  split_seed: null  # decides the held-out images; null takes seed
  folds: 0  # for cross-validation, cut the training images into this many parts; 0 is off
  fold: 1  # and hold out this one; all scores each in turn, and then trains on every image
  test_path: null  # a further set, on which the best model is scored once at the end; null finds test/
  class_map: null  # text file with one class a line; fixes their order, picks a subset, or names those of unlabelled images
  path_column: null  # CSV column of the images; null finds path, filename, image, id and the like
  label_column: null  # CSV column of the classes; null finds label, class, category and the like
  image_dir: null  # folder of a CSV's images; null looks beside and below the file
  label_pattern: null  # regular expression; its first group, found in a file's name (or with a /, its path), is the label
  multi_label: false  # an image has any number of labels: a table with a list in one cell, or a 0/1 column for each
  exclude: []  # files to leave out: patterns such as '*_mask.png', or files that list paths, as audit.py writes
  amend: []  # tables or class folders laid over data, in order: corrected labels and further images
  group_column: null  # table column of the patient or the like, whose images stay on one side; null guesses, none does not
  group_pattern: null  # likewise, by the first group of a regular expression, searched in the path below data
  find_copies: true  # search the pixels for copies and series, which must not leak; false suits published benchmarks
  data_root: data  # where torch/<name> sets are stored
  data_download: false  # download a torch/<name> set that is not there yet
  workers: null  # loader processes for each training process; null chooses
  pin_memory: true  # page-locked batches, for quick copies to a CUDA device
  cache: auto  # keep decoded images on disk: auto (if they fit a quarter of the free space), true or false
  cache_dir: null  # null is ~/.cache/plainfit; `python cache.py --clear` empties it
  decode_scale: 2.0  # training images are shrunk to this many times img_size before they are cropped

  # Preprocessing. It travels in the checkpoint; null takes the model's own value.
  img_size: null  # one number, or height and width
  in_chans: null  # 3 for colour, 1 for grey
  mean: null  # one number, or one a channel, on a scale of 0 to 1
  std: null  # likewise
  crop_pct: null  # share of the resized image that evaluation keeps; with squash and pad, null is 1
  crop_mode: null  # center, squash or pad; the last two keep all of an image; null lets the training images decide
  interpolation: null  # for evaluation: nearest, bilinear or bicubic
  pixel_range: null  # the values that are black and white in 16-bit and float images; null finds one range for the set

  # Augmentation and sampling, under timm's names.
  no_aug: false  # train on the evaluation view: no crops, flips, colour changes, erasing or mixing
  scale: [0.35, 1.0]  # range of a random crop's share of the area
  ratio: [0.75, 1.3333]  # range of a random crop's aspect ratio, relative to that of img_size
  translate: 0  # shift by up to this many pixels after the crop, mirroring the border
  hflip: 0.0  # probability of a left-right flip; 0.5 suits photos whose mirror image keeps its class
  vflip: 0.0  # probability of an upside-down flip
  color_jitter: 0.0  # strength of brightness, contrast and saturation changes
  train_interpolation: bilinear  # nearest, bilinear, bicubic, or random (one of the last two)
  aa: null  # rand-m9-mstd0.5 (RandAugment), original or v0 (AutoAugment), augmix-m5-w4-d2, or trivial
  reprob: 0.0  # probability of random erasing
  remode: pixel  # what fills an erased box: const, rand or pixel
  recount: 1  # most boxes erased in an image
  resplit: false  # never erase the clean split (without aug_splits: the first half of a batch)
  mixup: 0.0  # mixup alpha; 0 is off
  cutmix: 0.0  # cutmix alpha; 0 is off
  cutmix_minmax: null  # range of a cutmix box's side, as a share; turns cutmix on and replaces its alpha
  mixup_prob: 1.0  # probability of mixing
  mixup_switch_prob: 0.5  # probability of cutmix when both kinds are on
  mixup_mode: batch  # draw once a batch, pair or elem
  aug_repeats: 0  # show each drawn image this many times in a row; the epoch keeps its length
  aug_splits: 0  # views of each image, the first one clean, tied by the Jensen-Shannon loss; 0 is off
  epoch_repeats: 1  # passes over the data that count as one epoch
  balance: none  # for skewed sets: none, weights (in the loss) or sampling (each class equally often)

ModelConfig:
  model: resnet18.a1_in1k  # any timm model, one that an ExtraImport file registers, or auto, which compares a few
  pretrained: true  # start from the model's published weights
  model_kwargs: {}  # further arguments of the model; as a flag: --model-kwargs act_layer=gelu
  init_checkpoint: null  # start from this checkpoint, run folder or state dict; other classes get a new head
  head_fit_images: 5000  # first fit a new head on the frozen features of up to this many images; 0 is off
  head_penalty: 1.0  # strength of that fit's L2 penalty
  freeze_backbone: false  # train the head alone; BatchNorm statistics stay fixed too
  freeze_bn_stats: auto  # keep BatchNorm's statistics: auto (when fine-tuning on up to 5,000 images), true or false
  drop: 0.0  # dropout before the head
  drop_path: 0.0  # stochastic depth
  sync_bn: false  # share BatchNorm statistics between CUDA processes

TrainerConfig:
  epochs: 10  # raise it to extend a finished run; 0 only writes images.csv and fills the cache
  batch_size: 32  # for each process
  grad_accum_steps: 1  # batches summed into one optimizer step
  validation_batch_size: null  # null is 8 on a CPU (more for small images) and 64 on a GPU
  opt: adamw  # any timm optimizer: sgd, lamb, muon, lion, ...
  opt_kwargs: {}  # further arguments of the optimizer; as a flag: --opt-kwargs eps=1e-6
  lr: null  # the peak rate; null suits adamw: 1e-3 from scratch or frozen, else 3e-4, or 5e-5 on up to 5,000 images
  lr_scaling: none  # multiply lr by the number of processes (linear), by its root (sqrt), or none
  layer_decay: null  # each layer learns at this share of the next one's rate
  momentum: 0.9  # for the optimizers that have it
  weight_decay: 0.05  # norms and biases are spared
  sched: cosine  # after the warm-up: cosine, step, constant, or one that you add to train.py
  warmup_epochs: 0.5  # length of the linear warm-up
  min_lr: 0.0  # where the cosine ends
  decay_epochs: 30.0  # the step schedule drops after every this many epochs
  decay_rate: 0.1  # and multiplies the rate by this
  smoothing: 0.0  # label smoothing; 0.1 suits long runs, but undoes the head fit on a small set
  bce_loss: false  # binary cross-entropy instead of softmax cross-entropy
  bce_target_thresh: null  # mixed targets above this count as 1, the others as 0
  clip_grad: null  # largest gradient norm
  ema: false  # evaluate and save a moving average of the weights
  ema_decay: 0.9998  # reached gradually, so that short runs gain too
  eval_metric: top1  # picks best.pth: top1, balanced_accuracy, macro_f1, loss, steady_loss; multi_label: map, micro_f1
  patience: 0  # stop after this many epochs without a better model; 0 never stops early
