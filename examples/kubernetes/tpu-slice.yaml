# JAX on a v5e slice of 16 chips, which is four hosts.
#
#   paceline up -f tpu-slice.yaml --framework jax
apiVersion: batch/v1
kind: Job
metadata:
  name: slice
spec:
  completions: 4
  parallelism: 4
  template:
    spec:
      nodeSelector:
        cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
        cloud.google.com/gke-tpu-topology: 4x4
      containers:
        - name: trainer
          image: registry.example/jax-training:1
          command: [python3, train.py]
          resources:
            limits: {google.com/tpu: 4}
