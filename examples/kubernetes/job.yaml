# Three machines in an Indexed Job. Replace the two images and the command after `--`.
apiVersion: v1
kind: Service
metadata:
  name: example
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: example
---
apiVersion: batch/v1
kind: Job
metadata:
  name: example
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # Lost pods. The agent's own budget, --max-restarts, ends the job long before.
  backoffLimit: 1000
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
      # A pod that was killed or told to stop is replaced. Any other failure is the job's verdict.
      - action: FailJob
        onExitCodes:
          containerName: trainer
          operator: NotIn
          values: [137, 143]
  template:
    spec:
      subdomain: example
      restartPolicy: Never
      initContainers:
        - name: paceline
          image: registry.example/paceline:0.1.0
          args: [install, /paceline]
          volumeMounts:
            - {name: paceline, mountPath: /paceline}
      containers:
        - name: trainer
          image: registry.example/training:1
          command: [/paceline/agent, run, --, python3, train.py]
          env:
            - {name: PACELINE_MACHINES, value: "3"}
            - {name: PACELINE_HTTP, value: ":29411"}
          ports:
            - {name: metrics, containerPort: 29411}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          volumeMounts:
            - {name: paceline, mountPath: /paceline, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: paceline, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
