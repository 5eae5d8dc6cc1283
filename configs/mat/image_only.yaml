# MAT's first baseline: the whole image, then the words, through one LSTM.
#   mmcap train mat/image_only --data DATA --out RUN
base: mat/mat
model:
  objects: false
  attention: false
  shared_lstm: true
