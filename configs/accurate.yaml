# The best AP that the shots allow. docs/accurate.md says how each setting is chosen.
model: owlvit-b32
search: true # the canvas, the tiles and how deep to train
fallback: detic-r18 # trained from ImageNet weights, where the model's trunk does not find the objects
second_look: 32 # boxes; kept only if the likely gain pays for its time
