"""The configs that `serve` derives from a repository's: tasks on their slots, pools of heads, and `all-tasks`."""

import json
from collections.abc import Iterable, Mapping

from tritonclient.grpc.model_config_pb2 import TYPE_INT32, TYPE_STRING, ModelConfig, ModelInput, ModelInstanceGroup

from ...runtime import ADMITTED, RELAYED, SLOTTED, STATE_PARAMETER

_ORIGINAL = "original_size"


def set_parameter(config: ModelConfig, name: str, value: object) -> None:
    config.parameters[name].string_value = json.dumps(value)


def set_device(config: ModelConfig, device: str | None) -> None:
    """Without a `device`, Triton chooses."""
    for group in config.instance_group if device else ():
        group.kind = ModelInstanceGroup.KIND_GPU if device == "cuda" else ModelInstanceGroup.KIND_CPU
        group.gpus[:] = (list(group.gpus) or [0]) if device == "cuda" else []


def add_slots(preprocess: ModelConfig, count: int) -> None:
    for slot in range(count):
        preprocess.output.add(name=f"{SLOTTED}{slot}", data_type=TYPE_INT32, dims=[2])


def add_relay(preprocess: ModelConfig) -> None:
    preprocess.input.add(name=ADMITTED, data_type=TYPE_INT32, dims=[2], optional=True)
    preprocess.output.add(name=RELAYED, data_type=TYPE_STRING, dims=[1])


def pool_config(graph: ModelConfig, inputs: Iterable[ModelInput], postprocess: ModelConfig, slots: int) -> ModelConfig:
    """A model that runs where `graph` would, and gives what `postprocess` gives, in any number of rows."""
    config = ModelConfig(
        backend="python",
        max_batch_size=graph.max_batch_size,
        input=inputs,
        output=postprocess.output,
        instance_group=graph.instance_group,
        dynamic_batching=graph.dynamic_batching,
    )
    if all(tensor.name != "size" for tensor in config.input):
        config.input.add(name="size", data_type=TYPE_INT32, dims=[2])
    for slot in range(slots):
        config.input.add(name=f"{SLOTTED}{slot}", data_type=TYPE_INT32, dims=[2], optional=True)
    for tensor in config.output:
        tensor.dims[0] = 1 if tensor.name == "count" else -1
    return config


def put_on_slot(ensemble: ModelConfig, slot: int, first: str, pool: str | None, *, whole: bool) -> None:
    """`first` is its first step. A `pool` takes the place of the last two, and with `whole` of the trunk too."""
    steps = ensemble.ensemble_scheduling.step
    preprocess, trunk, head, postprocess = steps
    preprocess.output_map[f"{SLOTTED}{slot}"] = preprocess.output_map.pop(_ORIGINAL)
    preprocess.model_name = first
    if pool and whole:
        trunk.model_name = pool
        trunk.input_map.update(preprocess.output_map)
        trunk.output_map.clear()
        trunk.output_map.update(postprocess.output_map)
        del steps[-2:]
    elif pool:
        head.model_name = pool
        head.input_map.update({"size": postprocess.input_map["size"]})
        head.input_map[f"{SLOTTED}{slot}"] = postprocess.input_map[_ORIGINAL]
        head.output_map.clear()
        head.output_map.update(postprocess.output_map)
        del steps[-1]


def all_tasks_config(ensembles: Mapping[str, ModelConfig], version: int, state: object) -> ModelConfig:
    """One ensemble with the outputs TASK/boxes and so on. Triton runs only the steps behind those asked for."""
    if ensembles:
        config = ModelConfig(platform="ensemble", input=next(iter(ensembles.values())).input)
        config.max_batch_size = min(each.max_batch_size for each in ensembles.values())
    else:  # an ensemble needs a step
        config = ModelConfig(backend="python", max_batch_size=1, instance_group=[{"kind": "KIND_CPU"}])
        config.input.add(name="image", data_type=TYPE_STRING, dims=[1])
        config.output.add(name="count", data_type=TYPE_INT32, dims=[1])
    config.version_policy.specific.versions.append(version)
    set_parameter(config, STATE_PARAMETER, state)
    merged: dict[str, int] = {}  # from a model and its inputs to the step that runs it on them
    for task, ensemble in ensembles.items():
        outputs = {tensor.name for tensor in ensemble.output}
        names = {"image": "image"}  # from the task's own tensors to this ensemble's
        for own in ensemble.ensemble_scheduling.step:
            inputs = {name: names[tensor] for name, tensor in sorted(own.input_map.items())}
            shared = f"{own.model_name} {inputs} {task if outputs & set(own.output_map.values()) else ''}"
            if shared not in merged:
                merged[shared] = len(merged)
                config.ensemble_scheduling.step.add(model_name=own.model_name, model_version=1, input_map=inputs)
            step = config.ensemble_scheduling.step[merged[shared]]
            for name, tensor in own.output_map.items():
                step.output_map[name] = f"{task}/{tensor}" if tensor in outputs else f"{merged[shared]}:{name}"
                names[tensor] = step.output_map[name]
        for tensor in ensemble.output:
            config.output.add(name=f"{task}/{tensor.name}", data_type=tensor.data_type, dims=tensor.dims)
    _relay_images(config)
    return config


def _relay_images(ensemble: ModelConfig) -> None:
    """Let the very first step alone read the request's images, and accept or refuse them before any other begins.

    When a step fails, Triton 2.51 frees the request at once, though a step beside it may be about to read it.
    """
    readers = [step for step in ensemble.ensemble_scheduling.step if "image" in step.input_map]
    for step in readers[1:]:
        readers[0].output_map[RELAYED] = step.input_map["image"] = RELAYED
        if len(step.input_map) == 1:
            readers[0].output_map[_ORIGINAL] = step.input_map[ADMITTED] = ADMITTED
