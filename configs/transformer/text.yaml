# The recipe of the shipped transformer-en-de: the layers of transformer/tiny, in half its epochs.
#   mmcap train transformer/text --data MULTI30K --out RUN
# It has the subwords of translator/text, so the two can decode as an ensemble.
data:
  source: en
  target: de
  subwords: 6000
  mask_source: 0.05
model:
  kind: transformer
  hidden: 128
  feed_forward: 256
  heads: 4
  layers: 4
  dropout: 0.25
  objects: false
  image: false
train:
  batch_size: 128
  learning_rate: 4.0e-3
  warmup_steps: 1000
  decay: linear
  weight_decay: 0.07
  label_smoothing: 0.1
  average: 0.999
  max_epochs: 75
  patience: 75
  select: moses_bleu
decode:
  beam: 5
  length_penalty: 1.0
