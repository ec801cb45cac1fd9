# A pretrained network as the classifier. It needs the timm extra, and downloads weights.
classifier:
  encoder: backbone
  backbone: timm/vit_small_patch14_reg4_dinov2.lvd142m
  backbone_side: null
  examples: both
rescorer:
  min_score: null
