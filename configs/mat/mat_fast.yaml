# A quick way to a model as good as mat/mat. It is not the paper's recipe.
#   mmcap train mat/mat_fast --data DATA --out RUN
# Adam with a falling rate needs about a third of the epochs that the paper's SGD does.
base: mat/mat_adam
model:
  hidden: 256
train:
  learning_rate: 2.0e-3
  warmup_steps: 200
  decay: linear
  weight_decay: 0.1
  max_epochs: 10
  select: cider
decode:
  beam: 3  # a wider beam finds shorter captions, which score less
