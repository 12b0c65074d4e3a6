# Kubeflow Trainer's torch runtime, under Paceline's agent. Put your registry in place of registry.example, and apply it.
# A TrainJob then needs only `runtimeRef: {name: paceline-torch}`: the agent stands in for its torchrun.
# `paceline inject` gives the agent to any other runtime.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: paceline-torch
  labels: {trainer.kubeflow.org/framework: torch}
spec:
  mlPolicy: {numNodes: 1, torch: {}}
  template:
    spec:
      replicatedJobs:
      - name: node
        template:
          metadata: {labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}}
          spec: {template: {spec: {containers: [{name: node, image: "pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime"}]}}}
