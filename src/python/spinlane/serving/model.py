"""What tells one model from another, wherever each server keeps its copy."""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

# They say how the model was saved or is run, and nothing of its cache.
_INCIDENTAL = {"transformers_version", "use_cache", "dtype", "torch_dtype"}
_SAMPLES, _SAMPLE_BYTES = 8, 4096


def model_facts(config: Mapping[str, object], folder: Path | None) -> dict[str, str]:
    """Facts for a Layout: a Hugging Face configuration, and a digest of samples of the weights.

    The digest tells fine-tunes of one model apart. It is left out if there are no safetensors.
    """
    facts = {}
    for key, value in config.items():
        if not key.startswith("_") and key not in _INCIDENTAL:
            with contextlib.suppress(TypeError):
                facts[f"the model's {key}"] = json.dumps(value, sort_keys=True)
    digest = hashlib.sha256()
    # A repository may hold the same weights in a second form, which not every copy has.
    for path in sorted(folder.glob("model*.safetensors")) if folder else ():
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
        facts["the digest of the model's weights"] = digest.hexdigest()[:16]
    return facts
