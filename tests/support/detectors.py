"""DETR as transformers computes it."""

import json
import re

import numpy as np

from tests.support.data import reference

LABELS = ["cat", "dog", "<b>ünïcode</b>"]


def save_tiny(folder, layer_type="bottleneck"):
    torch, transformers = reference("torch"), reference("transformers")
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 32], depths=[1, 3], layer_type=layer_type, out_features=["stage2"]
    )
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    config = transformers.DetrConfig(
        backbone_config=backbone,
        d_model=32,
        num_queries=9,
        id2label=dict(enumerate(LABELS)),
        **{f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()},
    )
    model, generator = transformers.DetrForObjectDetection(config).eval(), torch.Generator().manual_seed(0)
    for name, weight in model.state_dict().items():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim > 1:
            weight.copy_(noise * (2 if "query" in name else 1.3 / weight[0].numel() ** 0.5))
        else:
            weight.copy_(noise / 8 + name.endswith(("weight", "running_var")))
    model.save_pretrained(folder)
    processor = transformers.DetrImageProcessorPil(size={"shortest_edge": 48, "longest_edge": 80})
    processor.save_pretrained(folder)
    return model, processor


def published(folder, scratch):
    """With transformers' own ResNet in place of timm's, which needs torchvision."""
    from safetensors.torch import load_file, save_file

    def renamed(name):
        for old, new in [
            (r"model\.conv1", "model.embedder.embedder.convolution"),
            (r"model\.bn1", "model.embedder.embedder.normalization"),
            (r"model\.layer(\d)", lambda m: f"model.encoder.stages.{int(m[1]) - 1}.layers"),
            (r"\.conv(\d)", lambda m: f".layer.{int(m[1]) - 1}.convolution"),
            (r"\.bn(\d)", lambda m: f".layer.{int(m[1]) - 1}.normalization"),
            (r"downsample\.0", "shortcut.convolution"),
            (r"downsample\.1", "shortcut.normalization"),
        ]:
            name = re.sub(old, new, name)
        return name

    transformers = reference("transformers")
    tensors = load_file(folder / "model.safetensors")
    save_file({renamed(name): each for name, each in tensors.items()}, scratch / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"backbone": None, "use_timm_backbone": False}
    config["backbone_config"] = {"model_type": "resnet", "out_features": ["stage4"]}
    (scratch / "config.json").write_text(json.dumps(config))
    model, report = transformers.DetrForObjectDetection.from_pretrained(scratch, output_loading_info=True)
    assert not report["missing_keys"]
    return model.eval(), transformers.DetrImageProcessorPil.from_pretrained(folder)


def found_by(model, processor, image, threshold):
    with reference("torch").no_grad():
        outputs = model(**processor(images=image, return_tensors="pt"))
    return processor.post_process_object_detection(outputs, threshold, [image.size[::-1]])[0]


def assert_found_as_by(model, processor, image, found, threshold, pixels, score):
    theirs = found_by(model, processor, image, threshold)
    order = theirs["scores"].argsort(descending=True)
    assert len(order)
    assert [each.label for each in found] == [model.config.id2label[int(n)] for n in theirs["labels"][order]]
    np.testing.assert_allclose([each.score for each in found], theirs["scores"][order], atol=score)
    np.testing.assert_allclose([each.box for each in found], theirs["boxes"][order], atol=pixels)
