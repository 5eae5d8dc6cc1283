# Self-critical fine-tuning of translator/everyday.
#   mmcap train translator/everyday_scst --data TEXT --init RUN --out NEW
base: translator/everyday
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
