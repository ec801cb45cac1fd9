# For a few hundred images. Classes come from the data, or from --data.classes.
detector:
  interval: 5
  training:
    components: 2
    root_rounds: [2, 2]
    merged_rounds: [1, 2]
    part_rounds: [2, 2]
    negative_images: 100
    cache_examples: 8000
classifier:
  codebook_samples: 100000
  max_examples: 4000
rescorer:
  budget: 40
  min_score: null
