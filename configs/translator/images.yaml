# Captions in one language from objects and the whole image: a start for your own photographs.
#   mmcap train translator/images --data DATA --out RUN
base: translator/text
data:
  source: null
  target: null
  subwords: 3000
model:
  words: false
  objects: true
  image: true
train:
  max_epochs: 8
  select: cider
decode:
  beam: 3
  length_penalty: 0.0
