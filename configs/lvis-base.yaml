# LVIS v0.5, first stage: Detic on the frequent and common classes only. docs/research.md has the commands.
model: detic-r50
weights: imagenet
size: 640x640

train: backbone,rpn,roi,box,projection # the class vectors stay fixed, so that rare classes start zero-shot
steps: 90000
batch_size: 32
learning_rate: 2.0e-3 # as the paper states it; Detic's own recipes use a tenth of this or less
warmup_steps: 1000
repeat_threshold: 0.001

crop: 640
scale_jitter: 2
rot90: false
sampled_boxes: 512
training_proposals: 2000

negatives: fed
subset_size: 50
