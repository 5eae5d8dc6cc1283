# Elliott et al.'s tables: five models, into German and into English, under the paper's recipe.
# The paper's data set is IAPR-TC12; any with English, German and image features will do.
#   mmcap ablate studies/elliott --data DATA --out DIR
systems:
  mlm: elliott/mlm
  lm_to_lm: elliott/lm_to_lm
  mlm_to_mlm: elliott/mlm_to_mlm
  lm_to_mlm: elliott/lm_to_mlm
  mlm_to_lm: elliott/mlm_to_lm
groups:
  de: {data.source: en, data.target: de, decode.max_length: 30}
  en: {data.source: de, data.target: en, decode.max_length: 30}
baselines: [mlm, lm_to_lm]
seeds: [0, 1, 2]
metrics: [bleu4, meteor, cider, perplexity]
controls: [image, source]
