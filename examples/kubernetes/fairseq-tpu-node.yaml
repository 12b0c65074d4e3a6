# fairseq on a TPU Node. The agent makes XRT_TPU_CONFIG of the address that GKE gives the pod.
#
#   paceline up -f fairseq-tpu-node.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: translation
spec:
  template:
    metadata:
      annotations:
        # It must match the image's torch_xla.
        tf-version.cloud-tpus.google.com: pytorch-1.13
    spec:
      containers:
        - name: trainer
          image: registry.example/fairseq-xla:1.13
          command: [fairseq-train, /data/binarized]
          args:
            - --tpu
            - --distributed-world-size=8
            - --arch=transformer
            - --optimizer=adam
            - --max-tokens=4096
            - --num-batch-buckets=4
            - --save-dir=/data/checkpoints
          resources:
            limits: {cloud-tpus.google.com/v3: 8, cpu: 16, memory: 64Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: translation-data}
