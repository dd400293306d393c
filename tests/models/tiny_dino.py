import torch
from transformers import Dinov2Config, Dinov2Model


def save_dino(folder):
    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=2, image_size=20)
    config.initializer_range = 0.2
    Dinov2Model(config).save_pretrained(folder)
    return folder
