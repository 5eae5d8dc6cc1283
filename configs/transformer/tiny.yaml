# English to German with the recipe of Wu et al.'s Transformer-Tiny (2021), for Multi30K.
#   mmcap train transformer/tiny --data MULTI30K --out RUN
#   mmcap average RUN --last 10 --out AVERAGED
# Eight batches of 64 sentences make an update of about 8,000 tokens. On Multi30K, the warm-up is
# then 2,000 updates, and the whole run about 8,000.
data:
  source: en
  target: de
  subwords: 10000
model:
  kind: transformer
  hidden: 128
  feed_forward: 256
  heads: 4
  layers: 4
  dropout: 0.3
  objects: false
  image: false
train:
  batch_size: 64
  accumulate: 8
  learning_rate: 5.0e-3
  warmup_steps: 16000
  decay: inverse_sqrt
  label_smoothing: 0.1
  max_epochs: 140
  keep_epochs: 10
  select: moses_bleu
decode:
  beam: 5
  length_penalty: 1.0
