# For from_imagenet.py. Chess pieces stand upright.
shots: 10
steps: 500
rot90: false
