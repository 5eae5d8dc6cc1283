seed: 0
source_model:
data:
  target: en
  more_targets: []
  source:
  pairing: random
  tokenizer:
  subwords:
  lowercase: false
  min_count: 5
  rare_words: drop
  max_words: 128
  normalize: true
  feature_length:
  object_threshold: 0.5
  max_objects: 7
  object_order: score
  drop_source: 0.0
  drop_image: 0.0
  mask_source: 0.0
  text_noise: 0.0
  allow_leaks: false
model:
  kind: elliott
  hidden: 256
  dropout: 0.5
  tied: false
  image: first
  cell: lstm
  layers: 1
train:
  batch_size: 100
  accumulate: 1
  optimizer: adam
  learning_rate: 0.002
  warmup_steps: 0
  decay: none
  halve_below:
  precision: float32
  clip_norm:
  l2: 1e-08
  weight_decay: 0.0
  label_smoothing: 0.0
  scheduled_sampling: 0.0
  scheduled_sampling_steps: 1
  average:
  freeze: []
  self_critical:
  candidates: sampled
  reward_full_stop: false
  max_epochs: 100
  select: bleu4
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
  beam: 1
  max_length: 36
  length_penalty: 0.0
  no_repeat: 0
  batch_size: 512
  precision: float32
  early_stopping: false
