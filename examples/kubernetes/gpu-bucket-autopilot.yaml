# Two machines of two GPUs on GKE Autopilot, with data and checkpoints in a bucket.
# The service account needs roles/storage.objectUser on it. The agent starts a rank on each GPU.
#
#   paceline up -f gpu-bucket-autopilot.yaml --hang-timeout 10m
apiVersion: batch/v1
kind: Job
metadata:
  name: ddp
spec:
  completions: 2
  parallelism: 2
  template:
    metadata:
      annotations:
        gke-gcsfuse/volumes: "true"
    spec:
      serviceAccountName: training
      nodeSelector:
        cloud.google.com/gke-accelerator: nvidia-l4
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: trainer
          image: registry.example/pytorch-training:1
          command: [python3, train.py, --checkpoint, /data/ddp.pt]
          resources:
            limits: {nvidia.com/gpu: 2, cpu: 8, memory: 32Gi}
          volumeMounts:
            - {name: bucket, mountPath: /data}
      volumes:
        - name: bucket
          csi:
            driver: gcsfuse.csi.storage.gke.io
            volumeAttributes:
              bucketName: example-bucket
              # A restart must see what another pod has saved.
              mountOptions: implicit-dirs,metadata-cache:ttl-secs:0,metadata-cache:negative-ttl-secs:0
