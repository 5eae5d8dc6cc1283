# MAT's second baseline: it reads the objects, and predicts from the decoder's state alone.
#   mmcap train mat/no_attention --data DATA --out RUN
base: mat/mat
model:
  attention: false
