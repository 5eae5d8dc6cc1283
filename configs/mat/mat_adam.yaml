# MAT under Adam, which needs far fewer epochs than the paper's SGD.
#   mmcap train mat/mat_adam --data DATA --out RUN
base: mat/mat
train:
  optimizer: adam
  learning_rate: 1.0e-3
  halve_below: null
  clip_norm: null
