# 88.9 Dice with 3 cases
method: unimatch-v1
adapt: false
labels_from: student
encoder: unet
head: unet
crop: 256
batch: 12
epochs: 300
optimizer: sgd
lr: 0.01
head_lr_factor: 1
warmup: 0
weight_decay: 1.0e-4
threshold: 0.95
dice: true
inference: resize
min_steps: 1
