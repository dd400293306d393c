# For from_imagenet.py. Chess pieces stand upright.
shots: 10
steps: 500
rot90: false
wide_crops: 0.3 # for both, so that they differ in their labels alone
