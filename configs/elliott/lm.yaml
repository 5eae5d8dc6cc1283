# The language model without an image. It has one sentence for all images, so perplexity selects it.
#   mmcap train elliott/lm --data DATA --out RUN
base: elliott/mlm
model:
  image: none
train:
  select: perplexity
