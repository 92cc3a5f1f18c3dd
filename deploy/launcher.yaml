# Virtual machines on AWS, for `ray up` from the repository's root. docs/reference/deploy.md has the commands.
cluster_name: automl
auth_mode: token  # `ray up` sends this machine's ~/.ray/auth_token.
max_workers: 4
idle_timeout_minutes: 5

provider:  # Ray's default security group lets only SSH in.
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # It runs the agent and reads the data; rewards go to the workers.
    node_config:
      InstanceType: m6i.xlarge
      # Ray's default is Ubuntu 18.04, too old for the wheels. Put here what this prints:
      #   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text --name \
      #     /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      ImageId: &image ami-REPLACE-ME
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 256}}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g6.xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}  # A lost node costs only a retry.
      BlockDeviceMappings: *disk

file_mounts:
  ~/wheel: ./dist

setup_commands:
  # Every node needs the same Python. It is no virtual environment, which Ray would copy whole for
  # each job that has cluster.pip.
  - python3 -m pip install --upgrade --break-system-packages --target ~/uv uv
  - ~/uv/bin/uv python install --install-dir ~/pythons 3.11.13
  - ln -sfn ~/pythons/cpython-3.11.13-linux-x86_64-gnu ~/python
  - >-
    ~/uv/bin/uv pip install --python ~/python/bin/python3 --break-system-packages boto3
    --reinstall-package automl-compress "$(echo ~/wheel/*.whl)[gpu,torchvision,timm,hf,gguf]"
  # llama.cpp, for the gguf format.
  - >-
    test -x ~/llama.cpp/bin/llama-quantize || (mkdir -p ~/micromamba &&
    curl -fsSL https://conda.anaconda.org/conda-forge/linux-64/micromamba-2.9.0-0.tar.bz2
    | tar -xj -C ~/micromamba bin/micromamba &&
    ~/micromamba/bin/micromamba create -y -p ~/llama.cpp -c conda-forge 'llama.cpp=9222=cpu*')
  - grep -q llama.cpp/bin ~/.bashrc || echo 'export PATH="$PATH:$HOME/llama.cpp/bin"' >> ~/.bashrc
  - grep -q python/bin ~/.bashrc || echo 'export PATH="$HOME/python/bin:$PATH"' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --object-manager-port=8076
    --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
    --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
