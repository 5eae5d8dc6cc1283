# Does the image help a translator? Words alone, the image and its objects alone, and both.
#   mmcap ablate studies/translator --data DATA --out DIR
systems:
  words: {config: translator/multimodal, overrides: {model.objects: false, model.image: false}}
  objects: {config: translator/multimodal, overrides: {model.words: false}}
  both: translator/multimodal
baselines: [words]
seeds: [0, 1, 2]
metrics: [bleu4, meteor, cider, moses_bleu]
controls: [image, source, masked, masked+image]
control_metric: bleu4
mask_source: 0.5
