# A head, workers and S3 storage on one machine. docs/reference/deploy.md has the commands.
name: automl

x-node: &node
  image: automl-compress:cpu
  pull_policy: never
  user: "1000:1000"
  init: true
  restart: unless-stopped
  shm_size: 2gb  # Ray's object store lives there.
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a long random text}
    AWS_ENDPOINT_URL: http://storage:8333
    AWS_ACCESS_KEY_ID: automl
    AWS_SECRET_ACCESS_KEY: ${STORAGE_SECRET:?set it to a long random text}
    AWS_EC2_METADATA_DISABLED: "true"

services:
  head:
    <<: *node
    # Only this service builds the image: several that write one tag can collide.
    build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}
    # It offers no CPUs, so that rewards are computed on the workers.
    command: >-
      ray start --block --head --num-cpus=0 --port=6379 --dashboard-host=0.0.0.0
      --object-store-memory=1500000000 --disable-usage-stats
    ports: ["127.0.0.1:8265:8265"]
    healthcheck:
      test: [CMD, ray, health-check, "--address=127.0.0.1:6379"]
      interval: 15s
      timeout: 30s
      start_period: 60s
    depends_on:
      bucket: {condition: service_completed_successfully}

  worker:
    <<: *node
    command: >-
      ray start --block --address=head:6379 --num-cpus=${WORKER_CPUS:-2}
      --object-store-memory=1500000000
    deploy:
      replicas: ${WORKERS:-2}
    depends_on:
      head: {condition: service_healthy}

  gpu-worker:
    <<: *node
    profiles: [gpu]
    image: automl-compress:cuda
    build: {context: .., dockerfile: deploy/Dockerfile, target: cuda}
    command: ray start --block --address=head:6379 --object-store-memory=1500000000
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
    depends_on:
      head: {condition: service_healthy}

  storage:
    image: chrislusf/seaweedfs:4.18
    user: "1000:1000"
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    entrypoint: [weed]
    # Only the S3 port asks for a key, so the others stay inside the container.
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false
      -master.volumeSizeLimitMB=1024 -volume.max=0
      -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0 -s3.config=/etc/s3.json
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["runs:/data"]
    configs: [{source: s3, target: /etc/s3.json}]

  bucket:
    <<: *node
    restart: on-failure  # Until the storage answers.
    command:
      - python
      - -c
      - >-
        from pyarrow.fs import S3FileSystem;
        S3FileSystem(endpoint_override="http://storage:8333", region="us-east-1",
        allow_bucket_creation=True).create_dir("runs")
    depends_on: [storage]

configs:
  s3:
    content: >-
      {"identities": [{"name": "automl", "actions": ["Admin", "Read", "Write", "List"],
      "credentials": [{"accessKey": "automl", "secretKey": "${STORAGE_SECRET:?}"}]}]}

volumes:
  runs:
