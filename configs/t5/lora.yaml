# Fine-tunes T5 with low-rank adapters, on a data set with two languages.
#   mmcap train t5/lora --data DATA --out RUN data.source=en data.target=de
data:
  source: en
  target: de
model:
  kind: t5
  pretrained: google-t5/t5-small
  lora_rank: 16
  lora_alpha: 32
train:
  batch_size: 16
  learning_rate: 1.0e-3
  warmup_steps: 20
  decay: linear
  clip_norm: 10.0
  max_epochs: 1
  select: moses_bleu
decode:
  beam: 4
  length_penalty: 1.0
  early_stopping: true
  max_length: 128
