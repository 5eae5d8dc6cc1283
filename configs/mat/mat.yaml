# Liu et al. (2017): attention over a sequence of objects, with the paper's recipe.
#   mmcap train mat/mat --data DATA --out RUN
# The limits on objects and words are those of the paper's last bucket. Padding changes no loss,
# so the shapes are chosen for speed; coco/mat sets the paper's four buckets.
data:
  min_count: 5
  rare_words: unk
  max_words: 30
  object_threshold: 0.5
  max_objects: 7
  object_order: score
model:
  kind: mat
  hidden: 512
  dropout: 0.5
train:
  batch_size: 64
  optimizer: sgd
  learning_rate: 0.1
  halve_below: 0.01
  clip_norm: 5.0  # the paper names none, but without one this rate diverges
  select: bleu4
  patience: 10
decode:
  beam: 20
