# The source model reads words and the image. The target model reads its last state.
#   mmcap train elliott/mlm_to_lm --data DATA --out RUN data.source=en data.target=de
base: elliott/mlm
source_model: elliott/mlm
model:
  image: none
