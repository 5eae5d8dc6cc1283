# Fine-tunes SmolVLM with low-rank adapters. It adapts the model that extracted the features.
#   mmcap extract PHOTOS --backbone smolvlm --out FEATURES
#   mmcap prepare table CAPTIONS --features FEATURES --out DATA
#   mmcap train vlm/lora --data DATA --out RUN
data:
  max_words: 1024
model:
  kind: smolvlm
  lora_rank: 8
  lora_alpha: 16
train:
  batch_size: 4
  learning_rate: 5.0e-4
  warmup_steps: 10
  decay: linear
  clip_norm: 10.0
  max_epochs: 2
  select: cider
decode:
  beam: 5
  batch_size: 32
