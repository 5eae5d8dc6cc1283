# Elliott et al. (2015): the multimodal language model, with the paper's recipe.
#   mmcap train elliott/mlm --data DATA --out RUN
data:
  min_count: 3
  rare_words: drop
model:
  kind: elliott
  hidden: 256
  dropout: 0.5
  image: first
train:
  batch_size: 100
  optimizer: adam
  learning_rate: 2.0e-3
  l2: 1.0e-8
  select: bleu4
  patience: 10
decode:
  beam: 1
