"""A cache as a safetensors file.

The file's metadata holds `format_version`, a `sha256` of everything else, and `content`: JSON with the model's
config, dtype and fingerprint, the cache's settings, and its state. In that JSON, {"tensor": "3"} stands for the
file's tensor of that name. `Cache.state` and `Store.state` give the state, and upgrade.py reads earlier formats.
Reading a file unpickles nothing, and imports no module that the file names.
"""

import hashlib
import json
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minigpt.cache.codecs.codec import Codec
from minigpt.cache.identity import fingerprint, same_shape
from minigpt.cache.interface import CachedModel
from minigpt.cache.lookup import import_policy
from minigpt.cache.policies import POLICIES, PREFILLS
from minigpt.cache.policy import Policy
from minigpt.cache.upgrade import upgraded, upgraded_fields
from minigpt.config import Config
from minigpt.errors import InputError, require
from minigpt.system.files import require_format
from minigpt.system.machine import dtype_name
from minigpt.system.tensor_files import open_tensors, write_tensors
from minigpt.user_code import subclasses_of

FORMAT_VERSION = 3
KIND = "minigpt cache"
BUILT_IN = POLICIES | PREFILLS | {"local": "minigpt.cache.policies.local:Local"}
CLASSES: dict[str, type[Any]] = {"policy": Policy, "codec": Codec}
SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple, "set": set}


def write_cache(
    path: Path, model: CachedModel, dtype: torch.dtype, settings: dict[str, Any], state: dict[str, Any]
) -> None:
    require(not path.exists() or _is_saved_cache(path), f"{path} exists and is not a saved cache; choose another name.")
    require(not any(each.is_file() for each in path.parents), f"{path} lies inside a file; choose another folder.")
    tensors: dict[str, Tensor] = {}
    content = {
        "config": model.config.as_json(),
        "dtype": dtype_name(dtype),
        "fingerprint": fingerprint(model),
        "settings": _to_json(settings, tensors),
        "state": _to_json(state, tensors),
    }
    text = json.dumps(content)
    metadata = {"kind": KIND, "format_version": str(FORMAT_VERSION), "content": text, "sha256": _hash(text, tensors)}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_tensors(path, tensors, metadata)


def read_cache(path: Path, model: CachedModel) -> tuple[dict[str, Any], dict[str, Any]]:
    """The cache's settings and its state."""
    require(not path.is_dir(), f"{path} is a folder; name a file that cache.save wrote.")
    with open_tensors(path, way_out="name a file that cache.save wrote, or prefill the text again") as file:
        metadata = file.metadata() or {}
        require(metadata.get("kind") == KIND, f"{path} is not a saved cache; name a file that cache.save wrote.")
        version = metadata.get("format_version", "")
        require_format(int(version) if version.isdecimal() else None, FORMAT_VERSION, path)
        tensors = {name: file.get_tensor(name) for name in list(file.keys())}
    is_intact = _hash(metadata.get("content", ""), tensors) == metadata.get("sha256")
    require(is_intact, f"{path} is damaged: its contents don't match their hash. Prefill the text again.")

    content = json.loads(metadata["content"])
    _check_model(content, model, path)
    tensors = {name: tensor.to(model.device, copy=True) for name, tensor in tensors.items()}
    state = _from_json(content["state"], tensors)
    settings = _from_json(content["settings"], tensors)
    if int(version) < 3:
        state = upgraded(state, int(version), model.config)
    codec = settings.get("kv_codec")  # a user's own is stored as an object. A name such as file.py:Class would be run.
    require(not (isinstance(codec, str) and ":" in codec), f"{path} was not written by cache.save; prefill again.")
    if settings["kv_bits"]:
        settings.setdefault("kv_codec", "token")  # format 1 knew no other
    return settings, state


def _to_json(value: object, tensors: dict[str, Tensor]) -> Any:
    """Tensors go into `tensors`, and leave their names behind."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        name = str(len(tensors))
        tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {"tensor": name}
    for kind, base in CLASSES.items():
        if isinstance(value, base):
            return {kind: _name_of(type(value)), "fields": _to_json(vars(value), tensors)}
    if type(value) is dict:
        return {"dict": [[_to_json(key, tensors), _to_json(each, tensors)] for key, each in value.items()]}
    if isinstance(value, list | tuple | set) and type(value) in SEQUENCES.values():
        return {type(value).__name__: [_to_json(each, tensors) for each in value]}
    raise InputError(
        f"This cache's policy holds a {type(value).__name__}, which can't be saved; keep only tensors, numbers, "
        "strings, lists, tuples, sets and dicts in its fields and in step.state."
    )


def _from_json(value: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return tensors[value["tensor"]]
    for kind in CLASSES.keys() & value.keys():
        return _rebuild(_class_named(value[kind], kind), _from_json(value["fields"], tensors))
    if "dict" in value:
        return {_from_json(key, tensors): _from_json(each, tensors) for key, each in value["dict"]}
    ((kind, items),) = value.items()
    return SEQUENCES[kind](_from_json(each, tensors) for each in items)


def _rebuild(saved_class: type, saved: dict[str, Any]) -> object:
    """A class of the same name may be another method by now. Its fields must at least be the same."""
    saved = upgraded_fields(saved_class, saved)
    declared = getattr(saved_class, "__dataclass_fields__", None)
    if declared is not None and _name_of(saved_class) not in BUILT_IN:
        require(
            all(field.name in saved for field in fields(saved_class) if field.init),
            f"This cache was filled under a {saved_class.__name__} with the fields {', '.join(saved)}, and the class "
            f"of that name now has {', '.join(declared)}; restore the old class, or prefill the text again.",
        )
    rebuilt: object = object.__new__(saved_class)
    vars(rebuilt).update(saved)
    return rebuilt


def _name_of(saved_class: type) -> str:
    """Our policies go by their short names, so that their modules may move."""
    address = f"{saved_class.__module__}:{saved_class.__qualname__}"
    return next((name for name, known in BUILT_IN.items() if known == address), address)


def _class_named(name: str, kind: str) -> type:
    """A user's class must be defined already. A script's may since have moved into a module, or the reverse."""
    if name in BUILT_IN:
        return import_policy(BUILT_IN[name])
    module, _, class_name = name.partition(":")
    namesakes = [each for each in subclasses_of(CLASSES[kind]) if each.__qualname__ == class_name]
    namesakes = [each for each in namesakes if _name_of(each) not in BUILT_IN]
    require(namesakes, f"This cache was filled under the {kind} {class_name}; define or import that class first.")
    from_same_module = [each for each in namesakes if each.__module__ == module]
    return (from_same_module or namesakes)[-1]  # the latest definition, as in a notebook


def _hash(text: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {dtype_name(tensor.dtype)} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _is_saved_cache(path: Path) -> bool:
    try:
        with open_tensors(path) as file:
            return (file.metadata() or {}).get("kind") == KIND
    except InputError:
        return False


def _check_model(content: dict[str, Any], model: CachedModel, path: Path) -> None:
    another = f"{path} was filled by another model"
    way_out = "load it with that one, or prefill the text again"
    require(content["config"].keys() <= asdict(model.config).keys(), f"{path} needs a newer minigpt; upgrade it.")
    require(same_shape(Config.from_json(content["config"]), model.config), f"{another}, of another shape; {way_out}.")
    require(
        content["dtype"] == dtype_name(model.dtype),
        f"{path} was filled in {content['dtype']} and the model is in {dtype_name(model.dtype)}; load the model with "
        f"dtype='{content['dtype']}'.",
    )
    require(content["fingerprint"] == fingerprint(model), f"{another}, with other weights; {way_out}.")
