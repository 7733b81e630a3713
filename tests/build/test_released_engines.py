"""Engine folders that a release wrote still open, and give transformers' values."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from logitrt.build import builder
from logitrt.build.engine.manifest import Manifest
from logitrt.build.graphs.tensorrt import PlanRecipe
from logitrt.plugins.logprobs import tensorrt_plugin

RELEASED = Path(__file__).parent / "released"
# The plans that the release writes for these models, with a TensorRT that accepts the logprob plugin.
PLAN_NAMES = {
    "format-1-dense": "first middle last head head_logprobs",
    "format-1-four-bit": "first middle middle_2 middle_3 last last_2 last_3 head head_logprobs",
    "format-1-experts": "first middle middle_2 last last_2 head head_logprobs",
    "format-2": (
        "first middle last head head_logprobs vision_first vision_middle vision_last vision_projector vision_deepstack"
    ),
}


@pytest.mark.parametrize("name", sorted(path.stem for path in RELEASED.glob("format-[13]*.json")))
def test_a_released_folder_still_opens(open_llm, name):
    expected = json.loads((RELEASED / f"{name}.json").read_text())
    score = open_llm(RELEASED / name).score(expected["prompt"])
    assert score.logprobs.tolist() == pytest.approx(expected["transformers_logprobs"], abs=1e-3)


def test_a_released_folder_with_a_tower_still_opens(open_llm):
    expected = json.loads((RELEASED / "format-2.json").read_text())
    image = np.arange(16 * 24 * 3).reshape(16, 24, 3).astype(np.uint8)
    context = {"prompt": expected["context"], "images": [image]}
    score = open_llm(RELEASED / "format-2").score(expected["continuation"], context=context)
    assert score.logprobs.tolist() == pytest.approx(expected["transformers_logprobs"], abs=1e-3)


@pytest.mark.parametrize("name", PLAN_NAMES)
def test_plan_files_keep_their_released_names(name, tmp_path, monkeypatch):
    """A build refuses to replace a folder that holds a file whose name it does not know."""
    monkeypatch.setattr(builder, "import_tensorrt", lambda: SimpleNamespace(__name__="tensorrt_rtx", __version__="1"))
    monkeypatch.setattr(tensorrt_plugin, "accepts_plugins", lambda trt: True)
    monkeypatch.setattr(PlanRecipe, "build", lambda recipe, trt: b"a plan")
    folder = builder.build_engine(RELEASED / name, tmp_path / "engine", backend="tensorrt")
    assert {path.name for path in folder.glob("*.plan")} == {f"{plan}.plan" for plan in PLAN_NAMES[name].split()}
    assert Manifest.read(folder).plans

    builder.build_engine(RELEASED / name, folder, backend="onnxruntime")
    assert not list(folder.glob("*.plan")) and not Manifest.read(folder).plans
