# 78.8 mIoU with 366 labels
method: unimatch-v1
adapt: false
labels_from: student
encoder: resnet101s.gluon_in1k
head: deeplabv3plus
crop: 321
batch: 8
epochs: 80
optimizer: sgd
lr: 0.001
head_lr_factor: 10
weight_decay: 1.0e-4
threshold: 0.95
inference: whole
min_steps: 1
