seed: 0
source_model:
data:
  target: en
  more_targets: []
  source:
  pairing: random
  tokenizer:
  subwords: 3000
  lowercase: false
  min_count: 3
  rare_words: drop
  max_words: 128
  normalize: rms
  object_threshold: 0.5
  max_objects: 7
  object_order: score
  drop_source: 0.0
  drop_image: 0.0
  mask_source: 0.05
  text_noise: 0.3
model:
  kind: translator
  hidden: 256
  dropout: 0.1
  tied: true
  heads: 4
  layers: 1
  words: false
  objects: false
  image: true
  remembered: 37248
train:
  batch_size: 32
  accumulate: 1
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
  scheduled_sampling: 0.0
  scheduled_sampling_steps: 1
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
  resident:
  steps_per_dispatch:
  checkpoint_minutes: 10.0
  log_every: 50
  keep_epochs: 1
  tensorboard: false
decode:
  beam: 3
  max_length: 30
  length_penalty: 0.0
  no_repeat: 2
  batch_size: 512
  precision: float32
