seed: 0
source_model:
data:
  target: de
  more_targets: []
  source: en
  pairing: random
  tokenizer:
  subwords: 6000
  lowercase: false
  min_count: 3
  rare_words: drop
  max_words: 128
  normalize: true
  feature_length:
  object_threshold: 0.5
  max_objects: 7
  object_order: score
  drop_source: 0.0
  drop_image: 0.0
  mask_source: 0.05
  text_noise: 0.0
model:
  kind: transformer
  hidden: 128
  dropout: 0.25
  tied: true
  heads: 4
  layers: 4
  words: true
  objects: false
  image: false
  remembered: 0
  feed_forward: 256
train:
  batch_size: 128
  accumulate: 1
  optimizer: adam
  learning_rate: 0.004
  warmup_steps: 1000
  decay: linear
  halve_below:
  precision: float32
  clip_norm:
  l2: 0.0
  weight_decay: 0.07
  label_smoothing: 0.1
  scheduled_sampling: 0.0
  scheduled_sampling_steps: 1
  average: 0.999
  self_critical:
  candidates: sampled
  reward_full_stop: false
  max_epochs: 75
  select: moses_bleu
  patience: 75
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
  beam: 5
  max_length: 80
  length_penalty: 1.0
  no_repeat: 0
  batch_size: 512
  precision: float32
  early_stopping: true
