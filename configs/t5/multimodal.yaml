# T5 with the image vector and the objects as further inputs of its encoder.
#   mmcap train t5/multimodal --data DATA --out RUN
base: t5/lora
model:
  image: true
  objects: true
