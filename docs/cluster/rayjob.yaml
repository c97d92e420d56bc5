# Labelling as a KubeRay job (KubeRay 1.6 or newer). Fill in the image, the bucket and the service account.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: labelmill-label
spec:
  entrypoint: >-
    labelmill label s3://BUCKET/labelmill/run s3://BUCKET/labelmill/pool s3://BUCKET/labelmill/labels
    --workers 8 --set device=gpu --set wait_minutes=30
  backoffLimit: 3  # a new attempt continues where the last one ended
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          serviceAccountName: labelmill  # bound to a role that can reach the bucket
          containers:
            - name: head
              image: &image REGISTRY/labelmill:TAG  # with dist/requirements.txt and the wheel installed
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: labelmill
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                resources:
                  limits: {cpu: "7", memory: 48Gi, nvidia.com/gpu: 1}
