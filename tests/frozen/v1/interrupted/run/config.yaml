seed: 0
source_model:
data:
  target: de
  source:
  pairing: random
  min_count: 1
  rare_words: drop
  max_words: 128
  normalize: true
  object_threshold: 0.5
  max_objects: 7
  object_order: score
model:
  kind: elliott
  hidden: 4
  dropout: 0.0
  image: first
  cell: lstm
  layers: 1
train:
  batch_size: 4
  optimizer: adam
  learning_rate: 0.05
  halve_below:
  clip_norm:
  l2: 1e-08
  max_epochs: 2
  select: bleu4
  patience: 10
  validation_beam: 1
  buckets:
  loader: plain
  tensorboard: false
decode:
  beam: 1
  max_length: 30
  length_penalty: 0.0
  batch_size: 64
