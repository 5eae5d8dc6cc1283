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
  min_count: 3
  rare_words: drop
  max_words: 1024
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
  kind: smolvlm
  hidden: 960
  dropout: 0.0
  tied: false
  prompt: Give a short caption of the image.
  lora_rank: 8
  lora_alpha: 16.0
  lora_targets:
  - query
  - key
  - value
  - out
  - gate
  - up
  - down
train:
  batch_size: 2
  accumulate: 1
  optimizer: adam
  learning_rate: 0.0002
  warmup_steps: 2
  decay: linear
  halve_below:
  precision: float32
  clip_norm: 10.0
  l2: 0.0
  weight_decay: 0.0
  label_smoothing: 0.0
  scheduled_sampling: 0.0
  scheduled_sampling_steps: 1
  average:
  freeze: []
  self_critical:
  candidates: sampled
  reward_full_stop: false
  max_epochs: 1
  select: perplexity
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
  beam: 5
  max_length: 44
  length_penalty: 0.0
  no_repeat: 0
  batch_size: 32
  precision: float32
  early_stopping: false
