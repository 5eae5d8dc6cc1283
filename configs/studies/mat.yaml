# MAT's ablation under the paper's recipe, whose data set is COCO in Karpathy's split.
#   mmcap ablate studies/mat --data DATA --out DIR
systems:
  image_only: mat/image_only
  no_attention: mat/no_attention
  mat: mat/mat
baselines: [image_only, no_attention]
seeds: [0, 1, 2]
metrics: [bleu1, bleu2, bleu3, bleu4, meteor, rouge_l, cider]
if_installed: [spice]
published:
  source: Table 3 of Liu et al. (2017), on 5,000 COCO images with R-FCN's objects
  scores:
    all:
      image_only:
        {bleu1: 70.5, bleu2: 50.4, bleu3: 35.7, bleu4: 25.0, meteor: 23.0, rouge_l: 51.6, cider: 92.7, spice: 17.2}
      no_attention:
        {bleu1: 71.1, bleu2: 54.2, bleu3: 40.3, bleu4: 29.8, meteor: 24.5, rouge_l: 51.9, cider: 96.1, spice: 17.8}
      mat:
        {bleu1: 73.1, bleu2: 56.7, bleu3: 42.9, bleu4: 32.3, meteor: 25.8, rouge_l: 54.1, cider: 105.8, spice: 18.9}
