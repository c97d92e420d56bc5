# 77.9 mIoU at 1/8
method: unimatch-v1
adapt: false
labels_from: student
encoder: resnet101s.gluon_in1k
head: deeplabv3plus
crop: 801
batch: 8
epochs: 240
optimizer: sgd
lr: 0.005
head_lr_factor: 1
weight_decay: 1.0e-4
threshold: 0
ohem: true
inference: window
min_steps: 1
