seed: 0
source_model:
data:
  target: en
  more_targets:
  - de
  source: en
  pairing: translations
  subwords: 5000
  lowercase: false
  min_count: 3
  rare_words: drop
  max_words: 128
  normalize: rms
  object_threshold: 0.5
  max_objects: 7
  object_order: score
  drop_source: 0.1
  drop_image: 0.4
  mask_source: 0.05
model:
  kind: translator
  heads: 4
  hidden: 256
  dropout: 0.1
  tied: true
  layers: 2
  words: true
  objects: true
  image: true
train:
  batch_size: 32
  optimizer: adam
  learning_rate: 0.0001
  warmup_steps: 50
  decay: none
  halve_below:
  precision: float32
  clip_norm: 10.0
  l2: 0.0
  weight_decay: 0.0
  label_smoothing: 0.0
  average: 0.995
  self_critical: 5
  candidates: beam
  reward_full_stop: true
  max_epochs: 2
  select: cider
  patience: 10
  validation_beam: 1
  buckets:
  loader: tf.data
  tensorboard: false
decode:
  beam: 3
  max_length: 50
  length_penalty: 0.0
  no_repeat: 0
  batch_size: 512
