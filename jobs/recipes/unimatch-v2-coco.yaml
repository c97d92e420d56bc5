# 58.7 mIoU at 1/128
method: unimatch-v2
adapt: false
encoder: dinov2-base
crop: 518
batch: 16
epochs: 20
lr: 5.0e-6
head_lr_factor: 40
weight_decay: 0.01
ema: 0.996
threshold: 0.95
ohem: false
inference: whole
min_steps: 1
