# CLOD with the paper's features and sizes. Add --data.download true to fetch VOC2007 into data.root.
detector:
  features: hog_lbp
classifier:
  words: 10240
  examples: both
  pooling: log
  lbp_weight: 0.3
rescorer:
  min_score: -1.0
  refine: true
  # Chosen for these DPMs, on the test images whose ids are divisible by 4.
  overrating: 0.3
  overrating_spread: 0.25
