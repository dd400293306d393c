# The second stage of base_and_novel.py. The trunk and the cascade's wide layers stay frozen.
train: classifier,projection,box
learning_rate: 1.0e-4
part_rates: {classifier: 1.0e-2}
proposals: 64
training_proposals: 64
sampled_boxes: 32
hflip: false
folds: 0
teachers: naive # the new classes have no text vectors, so there is no zero-shot teacher
