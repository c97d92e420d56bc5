# UniMatch V2 on Cityscapes, as published.
method: unimatch-v2
encoder: dinov2-base
crop: 798
batch: 8
epochs: 180
min_steps: 1
burn_in: 0
lr: 5.0e-6
head_lr_factor: 40
weight_decay: 0.01
ema: 0.996
threshold: 0.95
ohem: true
inference: window
