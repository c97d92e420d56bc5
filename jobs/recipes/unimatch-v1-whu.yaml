# 81.7 changed IoU at 20%
method: unimatch-v1
adapt: false
labels_from: student
encoder: resnet50s.gluon_in1k
head: deeplabv3plus
crop: 256
batch: 8
epochs: 80
rescale: 1.2
optimizer: sgd
lr: 0.02
head_lr_factor: 1
weight_decay: 1.0e-4
threshold: 0.95
inference: whole
min_steps: 1
