# 44.4 mIoU at 1/128
method: unimatch-v1
adapt: false
labels_from: student
encoder: xception65.ra3_in1k
head: deeplabv3plus
crop: 513
batch: 8
epochs: 30
optimizer: sgd
lr: 0.004
head_lr_factor: 10
weight_decay: 1.0e-4
threshold: 0.95
inference: whole
min_steps: 1
