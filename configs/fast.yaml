# The least latency at the default's AP. docs/fast.md says what is tried, and how one is chosen.
model: owlvit-b32
cut: true
fallback: detic-r18 # trained from ImageNet weights, where the model's trunk does not find the objects
