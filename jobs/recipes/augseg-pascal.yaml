# 78.8 mIoU with 366 labels
method: augseg
adapt: false
encoder: resnet101s.gluon_in1k
head: deeplabv3plus
crop: 513
batch: 16
epochs: 80
optimizer: sgd
lr: 0.001
head_lr_factor: 10
weight_decay: 1.0e-4
ema: 0.999
threshold: 0.95
inference: whole
min_steps: 1
