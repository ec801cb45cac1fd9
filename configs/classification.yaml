# Image classification with the paper's bag of words.
# pyramid, pooling, lbp_weight and C were chosen on VOC2007 val.
task: classification
classifier:
  words: 10240
  # Repeating the 1 x 1 grid gives the whole image more weight.
  pyramid: [[1, 1], [1, 1], [1, 1], [1, 1], [2, 2], [3, 1], [4, 4]]
  pooling: log
  lbp_weight: 0.3
  C: 4.0
  max_examples: 6000  # at 1.1 MB each
