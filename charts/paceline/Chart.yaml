apiVersion: v2
name: paceline
description: Paceline's coordinator, admission webhook, alerts and Kubeflow Trainer runtime
version: 0.1.0
appVersion: 0.1.0
# For the webhook's matchConditions.
kubeVersion: ">= 1.30.0-0"
