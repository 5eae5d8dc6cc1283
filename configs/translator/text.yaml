# Translation from words alone: the recipe of the shipped translator-en-de.
#   mmcap train translator/text --data MULTI30K --out RUN
data:
  source: en
  target: de
  subwords: 6000
  mask_source: 0.05
model:
  kind: translator
  hidden: 256
  layers: 2
  dropout: 0.25
  objects: false
  image: false
train:
  batch_size: 64
  learning_rate: 2.0e-3
  warmup_steps: 500
  decay: linear
  clip_norm: 10
  weight_decay: 0.1
  label_smoothing: 0.1
  average: 0.999
  max_epochs: 14
  select: moses_bleu
decode:
  beam: 5
  length_penalty: 1.0
