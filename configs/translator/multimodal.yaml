# Translation from words, objects and the whole image, sized for a few thousand sentences.
#   mmcap train translator/multimodal --data DATA --out RUN
base: translator/text
data:
  subwords: 3000
model:
  hidden: 128
  objects: true
  image: true
train:
  batch_size: 32
  learning_rate: 3.0e-3
  max_epochs: 20
  select: bleu4
