# Self-critical fine-tuning of translator/captioner.
#   mmcap train translator/captioner_scst --data CAPTIONS --data TRANSLATIONS --init RUN --out NEW
base: translator/captioner
model:
  dropout: 0.1
train:
  self_critical: 5
  candidates: beam
  reward_full_stop: true
  batch_size: 32
  learning_rate: 1.0e-4
  warmup_steps: 50
  decay: none
  weight_decay: 0
  label_smoothing: 0
  average: 0.995
  max_epochs: 2
