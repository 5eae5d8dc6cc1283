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
published:
  source: Tables 1 and 2 of Elliott et al. (2015), on IAPR-TC12 with VGG-16
  scores:
    de:
      mlm: {bleu4: 9.5, meteor: 20.4, perplexity: 10.35}
      lm_to_lm: {bleu4: 17.8, meteor: 29.9, perplexity: 8.95}
      mlm_to_mlm: {bleu4: 11.4, meteor: 23.2, perplexity: 9.69}
      lm_to_mlm: {bleu4: 12.1, meteor: 24.0, perplexity: 10.2}
      mlm_to_lm: {bleu4: 17.0, meteor: 29.2, perplexity: 8.84}
    en:
      mlm: {bleu4: 14.2, meteor: 15.4, perplexity: 6.7}
      lm_to_lm: {bleu4: 21.3, meteor: 19.6, perplexity: 6.0}
      mlm_to_mlm: {bleu4: 18.0, meteor: 18.0, perplexity: 6.3}
      lm_to_mlm: {bleu4: 17.3, meteor: 17.6, perplexity: 6.3}
      mlm_to_lm: {bleu4: 23.1, meteor: 20.9, perplexity: 5.7}
