# MAT's ablation under the paper's recipe, whose data set is COCO in Karpathy's split.
#   mmcap ablate studies/mat --data DATA --out DIR
systems:
  image_only: mat/image_only
  no_attention: mat/no_attention
  mat: mat/mat
baselines: [image_only, no_attention]
seeds: [0, 1, 2]
metrics: [bleu1, bleu2, bleu3, bleu4, meteor, rouge_l, cider]
