# One model that captions in English and German, and translates with or without the image.
#   mmcap train translator/captioner --data CAPTIONS --data TRANSLATIONS --out RUN
base: translator/text
data:
  target: en
  more_targets: [de]
  source: en
  pairing: translations
  subwords: 5000
  normalize: rms  # as the shipped `captioner` was trained
  drop_source: 0.1
  drop_image: 0.4
model:
  objects: true
  image: true
train:
  max_epochs: 6
  select: cider
decode:
  beam: 3
  length_penalty: 0.0
