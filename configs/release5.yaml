# CLOD at the paper's sizes, on the published voc-release5 models. Give their directory:
#   clod fit --config release5 --detector.release5 MODELS --data.root VOC --out RUN
detector:
  score_threshold: -1.1
classifier:
  words: 10240
  examples: both
rescorer:
  min_score: -1.0
