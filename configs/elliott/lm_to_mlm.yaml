# The source model reads words. The target model reads its last state and the image.
#   mmcap train elliott/lm_to_mlm --data DATA --out RUN data.source=en data.target=de
base: elliott/mlm
source_model: elliott/lm
