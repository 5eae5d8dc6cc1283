# A quick way to a model as good as elliott/mlm. It is not the paper's recipe.
#   mmcap train elliott/mlm_fast --data DATA --out RUN
# An image that enters at every step is learned from sooner, and a falling rate needs few epochs.
base: elliott/mlm
model:
  image: every
train:
  learning_rate: 4.0e-3
  warmup_steps: 100
  decay: linear
  max_epochs: 5
  select: cider
