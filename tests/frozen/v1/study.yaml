systems:
  transfer: elliott/mlm_to_lm
  mat: mat/mat_adam
overrides:
  data.target: de
  data.min_count: 1
  model.hidden: 4
  model.dropout: 0
  train.batch_size: 4
  train.learning_rate: 0.05
  train.max_epochs: 1
  train.loader: plain
  decode.beam: 2
  decode.max_length: 12
baselines: [transfer]
seeds: [0]
metrics: [bleu1, cider, perplexity]
