# A captioner on SigLIP's vectors, which can learn from captions alone: the first stage of the
# shipped `everyday`.
#   mmcap embed CAPTIONS --out TEXT
#   mmcap train translator/everyday --data TEXT --out RUN
base: translator/images
data:
  target: en
  subwords: 3000
  normalize: rms  # the noise and `remember` were tuned without centring
  text_noise: 0.3
model:
  layers: 1
  dropout: 0.1
  objects: false
train:
  learning_rate: 3.0e-3
  warmup_steps: 300
  max_epochs: 6
