# DistDGL on a TFJob: one pod for each partition, with no launch script.
#
#   paceline up -f dgl-tfjob.yaml
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: sage
spec:
  successPolicy: AllWorkers
  tfReplicaSpecs:
    Worker:
      replicas: 2
      template:
        spec:
          containers:
            - name: tensorflow # The operator insists on this name.
              image: registry.example/dgl-training:1
              command: [python3, train.py]
              args: [--ip_config, $(DGL_IP_CONFIG), --checkpoint, /data/sage.pt]
              env:
                - {name: DGL_CONF_PATH, value: /data/graph/communities.json}
                - {name: DGL_NUM_SERVER, value: "2"}
                - {name: DGL_NUM_TRAINER, value: "2"}
                - {name: DGL_NUM_SAMPLER, value: "1"}
              volumeMounts:
                - {name: data, mountPath: /data}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: graph-data}
