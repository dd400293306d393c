# The nuImages experiment of Madan et al. (arXiv 2312.14494). docs/research.md has the commands.
model: detic-swin-b
size: 900x1600
proposals: 512
proposal_candidates: 2048

train: projection,box # the paper's best setting; its code also trains roi
steps: 8000
batch_size: 8
learning_rate: 3.75e-6
warmup_steps: 50
hflip: false

negatives: pseudo
subset_size: 6
teacher_threshold: 0.2

# The paper takes the last step as it is.
folds: 0
stop_early: false
strengths: []
