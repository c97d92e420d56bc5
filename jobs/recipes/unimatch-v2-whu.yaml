# 87.9 changed IoU at 20%
method: unimatch-v2
adapt: false
labels_from: student
encoder: dinov2-base
crop: 252
batch: 8
epochs: 60
rescale: 1.2
lr: 5.0e-6
head_lr_factor: 40
weight_decay: 0.01
ema: 0.996
threshold: 0.95
inference: whole
min_steps: 1
