# LVIS v0.5, second stage: all classes from K shots, with --weights BASE_RUN. docs/research.md has the commands.
size: 640x640

train: projection,box
steps: 46000
batch_size: 32
learning_rate: 2.5e-5
warmup_steps: 50

negatives: pseudo
subset_size: 50
teacher_threshold: 0.2

# The paper takes the last step as it is.
folds: 0
stop_early: false
strengths: []
