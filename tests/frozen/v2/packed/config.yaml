seed: 0
source_model:
data:
  target: en
  more_targets:
  - de
  source: en
  pairing: translations
  subwords: 330
  lowercase: false
  min_count: 3
  rare_words: drop
  max_words: 128
  normalize: true
  object_threshold: 0.5
  max_objects: 7
  object_order: score
  drop_source: 0.1
  drop_image: 0.4
  mask_source: 0.05
model:
  kind: translator
  heads: 4
  hidden: 8
  dropout: 0.0
  tied: true
  layers: 1
  words: true
  objects: true
  image: true
train:
  batch_size: 8
  optimizer: adam
  learning_rate: 0.0001
  warmup_steps: 2
  decay: linear
  halve_below:
  precision: float32
  clip_norm: 10.0
  l2: 0.0
  weight_decay: 0.0
  label_smoothing: 0.0
  average: 0.9
  self_critical: 2
  max_epochs: 2
  select: cider
  patience: 10
  validation_beam: 1
  buckets:
  - - 8
    - 24
  loader: plain
  tensorboard: false
decode:
  beam: 1
  max_length: 24
  length_penalty: 0.0
  no_repeat: 0
  batch_size: 512
