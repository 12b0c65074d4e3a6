# Kubeflow Trainer's torch runtime, under Paceline's agent. Put your registry in place of registry.example, and apply it.
# A TrainJob then needs only `runtimeRef: {name: paceline-torch}`: the agent stands in for its torchrun.
# `paceline inject` gives the agent to any other runtime.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: paceline-torch
  labels:
    trainer.kubeflow.org/framework: torch
  annotations:
    paceline/original: "{\"version\":1,\"changes\":{}}"
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              template:
                spec:
                  containers:
                    - name: node
                      image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
                      env:
                        - name: PACELINE_POD_NAMESPACE
                          valueFrom:
                            fieldRef:
                              fieldPath: metadata.namespace
                        - name: PACELINE_POD_OWNER
                          valueFrom:
                            fieldRef:
                              fieldPath: "metadata.labels['jobset.sigs.k8s.io/jobset-name']"
                        - name: PACELINE_EXIT_CODES
                          value: paceline
                        - name: PACELINE_MAX_RESTARTS
                          value: "3"
                        - name: PACELINE_JOIN_TIMEOUT
                          value: "1h"
                        - name: PACELINE_NODE
                          valueFrom:
                            fieldRef:
                              fieldPath: spec.nodeName
                        - name: PACELINE_HTTP
                          value: ":29411"
                        - name: PACELINE_SHUTDOWN_GRACE
                          value: "25s"
                        - name: PACELINE_JOB
                          value: $(PACELINE_POD_OWNER)
                        - name: PACELINE_TOKEN
                          valueFrom:
                            fieldRef:
                              fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"
                      ports:
                        - name: agent-metrics
                          containerPort: 29411
                      volumeMounts:
                        - name: paceline
                          mountPath: /paceline
                          readOnly: true
                        - name: paceline
                          mountPath: /usr/local/bin/agent
                          subPath: agent
                          readOnly: true
                        - name: paceline-shm
                          mountPath: /dev/shm
                        - name: paceline
                          mountPath: /opt/conda/bin/torchrun
                          subPath: agent
                          readOnly: true
                        - name: paceline
                          mountPath: /opt/venv/bin/torchrun
                          subPath: agent
                          readOnly: true
                        - name: paceline
                          mountPath: /usr/local/sbin/torchrun
                          subPath: agent
                          readOnly: true
                        - name: paceline
                          mountPath: /usr/local/bin/torchrun
                          subPath: agent
                          readOnly: true
                  initContainers:
                    - name: paceline
                      image: registry.example/paceline:0.1.0
                      args:
                        - install
                        - /paceline
                      volumeMounts:
                        - name: paceline
                          mountPath: /paceline
                      securityContext:
                        allowPrivilegeEscalation: false
                        capabilities:
                          drop:
                            - ALL
                        readOnlyRootFilesystem: true
                        runAsNonRoot: true
                        seccompProfile:
                          type: RuntimeDefault
                  volumes:
                    - name: paceline
                      emptyDir: {}
                    - name: paceline-shm
                      emptyDir:
                        medium: Memory
                  restartPolicy: Never
                metadata:
                  annotations:
                    paceline/shutdown-grace: "25s"
                    kubectl.kubernetes.io/default-container: node
                  labels:
                    paceline/job: paceline-torch
              podReplacementPolicy: Failed
              podFailurePolicy:
                rules:
                  - action: Ignore
                    onPodConditions:
                      - type: DisruptionTarget
                        status: "True"
                  - action: Ignore
                    onExitCodes:
                      containerName: node
                      operator: In
                      values:
                        - 129
                        - 131
                        - 143
                  - action: Count
                    onExitCodes:
                      containerName: node
                      operator: In
                      values:
                        - 137
                        - 255
                  - action: FailJob
                    onExitCodes:
                      containerName: node
                      operator: NotIn
                      values:
                        - 129
                        - 131
                        - 137
                        - 143
                        - 255
              backoffLimitPerIndex: 6
              maxFailedIndexes: 0
              completionMode: Indexed
      network:
        enableDNSHostnames: true
        publishNotReadyAddresses: true
