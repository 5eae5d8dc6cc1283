seed: 0
source_model:
data:
  target: de
  more_targets: []
  source: en
  pairing: random
  subwords: 6000
  lowercase: false
  min_count: 3
  rare_words: drop
  max_words: 128
  normalize: true
  object_threshold: 0.5
  max_objects: 7
  object_order: score
  drop_source: 0.0
  drop_image: 0.0
  mask_source: 0.05
model:
  kind: translator
  heads: 4
  hidden: 256
  dropout: 0.25
  tied: true
  layers: 2
  words: true
  objects: false
  image: false
train:
  batch_size: 64
  optimizer: adam
  learning_rate: 0.002
  warmup_steps: 500
  decay: linear
  halve_below:
  precision: float32
  clip_norm: 10.0
  l2: 0.0
  weight_decay: 0.1
  label_smoothing: 0.1
  average: 0.999
  self_critical:
  max_epochs: 14
  select: moses_bleu
  patience: 10
  validation_beam: 1
  buckets:
  loader: tf.data
  tensorboard: false
decode:
  beam: 5
  max_length: 80
  length_penalty: 1.0
  no_repeat: 0
  batch_size: 512
  early_stopping: true
