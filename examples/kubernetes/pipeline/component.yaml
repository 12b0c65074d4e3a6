# A Kubeflow Pipelines step that trains on several machines, shows their logs, and fails if the job does.
# The pipeline's service account needs role.yaml.
#
#   train = kfp.components.load_component_from_file("component.yaml")
#   train(name="bert", image="registry.example/training:1", machines=4, gpus=8, gpu_type="h100", script="python3 train.py")
name: Train with Paceline
inputs:
  - {name: name, type: String}
  - {name: image, type: String}
  - {name: machines, type: Integer}
  - {name: script, type: String}
  - {name: gpus, type: Integer, default: "0"}
  - {name: gpu_type, type: String, optional: true}
  # Such as v5litepod-16. `machines` is then its number of hosts.
  - {name: tpu_type, type: String, optional: true}
  - {name: tpu_topology, type: String, optional: true}
  # How often each machine runs the script. auto is once for each GPU; give 1 if the script starts the ranks itself.
  - {name: procs, type: String, default: auto}
implementation:
  container:
    image: registry.example/paceline:0.1.0
    # With `reload`, a step that is retried replaces its earlier job.
    command: [/bin/paceline, reload, --follow, --agent-image, "registry.example/paceline:0.1.0"]
    args:
      - --name
      - {inputValue: name}
      - --image
      - {inputValue: image}
      - --machines
      - {inputValue: machines}
      - --gpus
      - {inputValue: gpus}
      - --procs
      - {inputValue: procs}
      - {if: {cond: {isPresent: gpu_type}, then: [--gpu-type, {inputValue: gpu_type}]}}
      - {if: {cond: {isPresent: tpu_type}, then: [--tpu-type, {inputValue: tpu_type}]}}
      - {if: {cond: {isPresent: tpu_topology}, then: [--tpu-topology, {inputValue: tpu_topology}]}}
      - --
      - sh
      - -c
      - {inputValue: script}
