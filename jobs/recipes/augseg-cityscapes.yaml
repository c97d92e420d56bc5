# 77.8 mIoU at 1/8
method: augseg
adapt: false
encoder: resnet101s.gluon_in1k
head: deeplabv3plus
crop: 800
batch: 16
epochs: 240
optimizer: sgd
lr: 0.01
head_lr_factor: 1
weight_decay: 5.0e-4
ema: 0.996
threshold: 0
ohem: true
ohem_min_kept: 50000
inference: window
min_steps: 1
