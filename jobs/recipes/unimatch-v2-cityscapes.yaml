# 84.3 mIoU at 1/8
method: unimatch-v2
adapt: false
encoder: dinov2-base
crop: 798
batch: 8
epochs: 180
lr: 5.0e-6
head_lr_factor: 40
weight_decay: 0.01
ema: 0.996
threshold: 0.95
ohem: true
inference: window
min_steps: 1
