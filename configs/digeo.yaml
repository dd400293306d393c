# DiGeo (Ma et al., CVPR 2023), for a set with many boxes of base classes and few of novel ones. See docs/research.md.
classifier: etf
negatives: naive
self_distillation: true
repeat_threshold: 0.1 # the student sees the images of rare classes more often
