# MAT on COCO, with the paper's buckets of (items, words). The paper: CIDEr 105.8, with R-FCN objects.
#   mmcap train coco/mat --data DATA --out RUN
base: mat/mat
data:
  target: en
train:
  buckets: [[2, 10], [4, 15], [6, 20], [8, 30]]
