# The source model reads words and the image. The target model reads its last state and the image.
#   mmcap train elliott/mlm_to_mlm --data DATA --out RUN data.source=en data.target=de
base: elliott/mlm
source_model: elliott/mlm
