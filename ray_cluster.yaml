# A Ray cluster on AWS: a small head, and spot workers that come and go with the work.
# docs/cluster.md says how to get the values marked FILL IN, and how to launch it.
cluster_name: labelmill
max_workers: 10
idle_timeout_minutes: 10
auth_mode: token

provider:
  type: aws
  region: us-east-1  # FILL IN: your bucket's region
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it runs the drivers, and no workers
    node_config:
      <<: &every_node
        ImageId: ami-FILL-IN
        # Without groups of its own, Ray opens SSH to the world.
        SecurityGroupIds: [sg-FILL-IN]
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
      InstanceType: m7i.xlarge
      # Without a profile of its own, Ray gives the head all of EC2 and S3.
      IamInstanceProfile: {Name: labelmill-head}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      <<: *every_node
      InstanceType: g6e.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: labelmill-worker}
  cpu:  # for pack and export
    min_workers: 0
    max_workers: 2
    resources: {CPU: 16}
    node_config:
      <<: *every_node
      InstanceType: c7i.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: labelmill-worker}

# `make dist` fills this folder with the wheel and the locked version of every package, Ray included.
file_mounts:
  ~/dist: ./dist

setup_commands:
  - sudo apt-get -o DPkg::Lock::Timeout=300 update -q
  - sudo apt-get -o DPkg::Lock::Timeout=300 install -qy python3-venv python3-dev g++
  - test -d ~/venv || python3 -m venv ~/venv
  - ~/venv/bin/pip install -q --require-hashes -r ~/dist/requirements.txt
  - ~/venv/bin/pip install -q --no-deps --force-reinstall ~/dist/labelmill-*.whl
  - grep -q venv/bin ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH' >> ~/.bashrc
  # A training job that is stopped needs time to save, and many workers ask for the role's credentials at once.
  - >-
    echo 'export RAY_JOB_STOP_WAIT_TIME_S=300 AWS_METADATA_SERVICE_NUM_ATTEMPTS=5 AWS_METADATA_SERVICE_TIMEOUT=5'
    > ~/ray.env
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; . ~/ray.env;
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; . ~/ray.env; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
