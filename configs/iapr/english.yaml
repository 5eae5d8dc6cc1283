# Elliott et al.'s best English model on IAPR-TC12. The paper: BLEU-4 23.1, with VGG-16 fc7 features.
#   mmcap train iapr/english --data DATA --out RUN
base: elliott/mlm_to_lm
data:
  source: de
  target: en
decode:
  max_length: 30
