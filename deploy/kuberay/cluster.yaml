# A standing cluster to submit to, with GPU workers that scale from zero. Needs KubeRay 1.6.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: automl
spec:
  rayVersion: 2.61.0
  authOptions:
    mode: token  # KubeRay keeps it in a Secret of the cluster's name.
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 300
    securityContext: &container
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      num-cpus: "0"  # It runs the agent and reads the data; rewards go to the workers.
    template:
      spec:
        securityContext: &pod
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray-head
            image: registry.example.com/automl-compress:cpu
            securityContext: *container
            envFrom:  # Only the head opens the storage.
              - secretRef: {name: automl-storage, optional: true}
            resources:
              requests: {cpu: "4", memory: 16Gi}
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          securityContext: *pod
          containers:
            - name: ray-worker
              image: registry.example.com/automl-compress:cpu
              securityContext: *container
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          securityContext: *pod
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: registry.example.com/automl-compress:cuda
              securityContext: *container
              resources:
                requests: {cpu: "4", memory: 24Gi, nvidia.com/gpu: 1}
                limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: 1}
