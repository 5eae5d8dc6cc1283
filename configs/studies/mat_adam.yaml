# MAT's ablation under Adam.
#   mmcap ablate studies/mat_adam --data DATA --out DIR
systems:
  image_only: mat/image_only
  no_attention: mat/no_attention
  mat: mat/mat_adam
overrides:
  train.optimizer: adam
  train.learning_rate: 1.0e-3
  train.halve_below: null
  train.clip_norm: null
baselines: [image_only, no_attention]
seeds: [0, 1, 2]
metrics: [bleu1, bleu2, bleu3, bleu4, meteor, rouge_l, cider]
