# Elliott et al.'s prediction that the image becomes essential where the two languages'
# descriptions are written independently, as in Multi30K task 2.
#   mmcap ablate studies/elliott_independent --data DATA --out DIR
systems:
  mlm: elliott/mlm
  lm_to_lm: elliott/lm_to_lm
  mlm_to_lm: elliott/mlm_to_lm
  lm_to_mlm: elliott/lm_to_mlm
groups:
  de: {data.source: en, data.target: de, decode.max_length: 30}
baselines: [mlm, lm_to_lm]
seeds: [0, 1, 2]
metrics: [bleu4, meteor, cider, perplexity]
controls: [image, source]
