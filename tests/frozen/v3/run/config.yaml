seed: 0
source_model:
data:
  target: de
  more_targets: []
  source:
  pairing: random
  tokenizer: none
  subwords:
  lowercase: false
  min_count: 1
  rare_words: drop
  max_words: 128
  normalize: true
  object_threshold: 0.5
  max_objects: 7
  object_order: score
  drop_source: 0.0
  drop_image: 0.0
  mask_source: 0.0
model:
  kind: elliott
  hidden: 4
  dropout: 0.5
  tied: false
  image: first
  cell: lstm
  layers: 1
train:
  batch_size: 8
  optimizer: adam
  learning_rate: 0.05
  warmup_steps: 0
  decay: none
  halve_below:
  precision: float32
  clip_norm:
  l2: 1e-08
  weight_decay: 0.0
  label_smoothing: 0.0
  average:
  self_critical:
  candidates: sampled
  reward_full_stop: false
  max_epochs: 2
  select: perplexity
  patience: 10
  validation_beam: 1
  buckets:
  - - 1
    - 12
  loader: plain
  resident:
  steps_per_dispatch:
  checkpoint_minutes: 10.0
  log_every: 50
  keep_epochs: 2
  tensorboard: false
decode:
  beam: 1
  max_length: 8
  length_penalty: 0.0
  no_repeat: 0
  batch_size: 512
  precision: float32
