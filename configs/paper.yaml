# Use after voc2007: the paper's examples, pooling, threshold and unrefined boxes. Less accurate.
classifier:
  examples: boxes
  pooling: max
  lbp_weight: 1.0
rescorer:
  min_score: -0.95
  refine: false
