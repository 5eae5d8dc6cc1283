# Elliott et al.'s best German model on IAPR-TC12. The paper: BLEU-4 17.8.
#   mmcap train iapr/german --data DATA --out RUN
base: elliott/lm_to_lm
data:
  source: en
  target: de
decode:
  max_length: 30
