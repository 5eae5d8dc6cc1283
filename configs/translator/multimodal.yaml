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
  max_epochs: 30
  select: bleu4
