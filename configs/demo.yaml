# The whole pipeline, at toy sizes, on synthetic images that it generates in the run directory.
out: runs/demo
test: true
data:
  synthetic: 320
detector:
  interval: 5
  pca_dimensions: 23
  training:
    components: 1
    parts: 4
    root_area: [1600, 2400]
    root_rounds: [1, 2]
    merged_rounds: [1, 1]
    part_rounds: [2, 2]
    negative_images: 40
    cache_examples: 3000
    spare: 0.5
classifier:
  sift_sizes: [12]
  lbp_sizes: [12]
  words: 256
  codebook_samples: 30000
  max_examples: 1500
rescorer:
  budget: 20
