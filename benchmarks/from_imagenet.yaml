# For from_imagenet.py. Chess pieces stand upright.
shots: 10
steps: 600
rot90: false
