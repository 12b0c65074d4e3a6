# A Kubeflow Pipelines step that trains on several machines, shows their logs, and fails if the job does.
# The pipeline's service account needs role.yaml.
#
#   train = kfp.components.load_component_from_file("component.yaml")
#   train(name="bert", image="registry.example/training:1", machines=4, gpus=8, script="python3 train.py")
name: Train with Paceline
inputs:
  - {name: name, type: String}
  - {name: image, type: String}
  - {name: machines, type: Integer}
  - {name: gpus, type: Integer}
  - {name: script, type: String}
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
      - --
      - sh
      - -c
      - {inputValue: script}
