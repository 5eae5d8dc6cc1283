seed: 0
source_model:
data:
  target: en
  more_targets:
  - de
  source: en
  pairing: translations
  tokenizer:
  subwords: 330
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
  text_noise: 0.0
  allow_leaks: false
model:
  kind: translator
  hidden: 8
  dropout: 0.0
  tied: true
  heads: 4
  layers: 1
  words: true
  objects: true
  image: true
  remembered: 0
train:
  batch_size: 8
  accumulate: 1
  optimizer: adam
  learning_rate: 0.002
  warmup_steps: 2
  decay: none
  halve_below:
  precision: float32
  clip_norm: 10.0
  l2: 0.0
  weight_decay: 0.1
  label_smoothing: 0.1
  scheduled_sampling: 0.0
  scheduled_sampling_steps: 1
  average:
  freeze:
  - embedding
  self_critical:
  candidates: sampled
  reward_full_stop: false
  max_epochs: 1
  select: cider
  patience: 10
  validation_beam: 1
  buckets:
  loader: plain
  resident:
  steps_per_dispatch:
  checkpoint_minutes: 10.0
  log_every: 50
  keep_epochs: 1
  tensorboard: false
decode:
  beam: 1
  max_length: 8
  length_penalty: 0.0
  no_repeat: 0
  batch_size: 512
  precision: float32
