# The most accurate without a pretrained network: Fisher vectors of RootSIFT and color.
classifier:
  encoder: fisher
  examples: both
  max_examples: 24000
  whole_share: 0.5
rescorer:
  min_score: -1.0
  mirror: true  # applies only with refine, which voc2007 enables
