"""A small random VITS from transformers, saved with the names and settings of a Piper voice."""

import json
import re

import onnx
from onnx import helper, numpy_helper

from tests.support.data import reference

PHONEMES = "_^$ !,.:;?abdefhijklmnpstuvwzæðŋɐɑɒɔəɛɜɡɪɹʃʊʌʒˈˌːθʲ"
SETTINGS = {
    "audio": {"sample_rate": 16000},
    "espeak": {"voice": "en"},
    "inference": {"noise_scale": 0.5, "length_scale": 2, "noise_w": 0.8},
    "num_speakers": 1,
    "phoneme_id_map": {phoneme: [number] for number, phoneme in enumerate(PHONEMES)},
}
_RENAMES = [
    (r"text_encoder\.project", "enc_p.proj"),
    (r"text_encoder\.(.*)layers\.(\d)\.attention", r"enc_p.\1attn_layers.\2"),
    (r"text_encoder\.(.*)layers\.(\d)\.feed_forward", r"enc_p.\1ffn_layers.\2"),
    (r"text_encoder\.(.*)layers\.(\d)\.layer_norm", r"enc_p.\1norm_layers_1.\2"),
    (r"text_encoder\.(.*)layers\.(\d)\.final_layer_norm", r"enc_p.\1norm_layers_2.\2"),
    (r"\.([qkvo])(ut)?_proj", r".conv_\1"),
    (r"duration_predictor", "dp"),
    (r"^(dp|flow)(.*)\.conv_(pre|proj|post)", r"\1\2.\3"),
    (r"^(dp|flow)\.flows\.(\d)", lambda m: f"{m[1]}.flows.{2 * int(m[2]) - (m[1] == 'dp')}"),
    ("conv_dds", "convs"),
    ("convs_dilated", "convs_sep"),
    ("convs_pointwise", "convs_1x1"),
    ("wavenet", "enc"),
    ("decoder", "dec"),
    ("upsampler", "ups"),
]


def random_vits():
    torch, transformers = reference("torch"), reference("transformers")
    config = transformers.VitsConfig(
        vocab_size=len(PHONEMES),
        hidden_size=16,
        num_hidden_layers=2,
        ffn_dim=24,
        flow_size=12,
        spectrogram_bins=4,
        upsample_initial_channel=16,
        upsample_rates=[4, 2],
        upsample_kernel_sizes=[8, 4],
        resblock_kernel_sizes=[3, 5],
        resblock_dilation_sizes=[[1], [1, 3]],
        depth_separable_num_layers=2,
        duration_predictor_num_flows=3,
        prior_encoder_num_flows=3,
        prior_encoder_num_wavenet_layers=2,
        posterior_encoder_num_wavenet_layers=1,
        wavenet_dilation_rate=2,
    )
    torch.manual_seed(0)
    model = transformers.VitsModel(config).eval().requires_grad_(False)
    for each in model.parameters():
        each.normal_(0, 0.3 if each.ndim == 1 else each[0].numel() ** -0.5)
    model.duration_predictor.flows[0].log_scale.fill_(0.5)
    return model


def voice_graph(model):
    """The nodes that hold weights, and nothing between them."""
    graph, nn = onnx.GraphProto(), reference("torch").nn

    def add(name, values):
        graph.initializer.append(numpy_helper.from_array(values.numpy(), name))
        return name

    def use(op, *inputs, **attributes):
        graph.node.append(helper.make_node(op, inputs, [], **attributes))

    for name, module in model.named_modules():
        if re.match(r"posterior|duration_predictor\.(post|flows\.1)", name):
            continue
        for old, new in _RENAMES:
            name = re.sub(old, new, name)
        if isinstance(module, nn.Embedding):
            use("Gather", add("sid", module.weight), "input")
        elif isinstance(module, nn.LayerNorm):
            add(f"{name}.gamma", module.weight), add(f"{name}.beta", module.bias)
        elif isinstance(module, nn.Linear):
            use(
                "Conv", "x", add(f"{name}.weight", module.weight[..., None]), add(f"{name}.bias", module.bias)
            )
        elif isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
            folded = f"onnx::Conv_{len(graph.node)}" if ".enc." in name else f"{name}.weight"
            biases = [] if module.bias is None else [add(f"{name}.bias", module.bias)]
            steps = {"strides": module.stride, "dilations": module.dilation, "pads": module.padding * 2}
            use(
                "ConvTranspose" if module.transposed else "Conv",
                "x",
                add(folded, module.weight),
                *biases,
                **steps,
            )
        elif hasattr(module, "emb_rel_k"):
            add(f"{name}.emb_rel_k", module.emb_rel_k), add(f"{name}.emb_rel_v", module.emb_rel_v)
        elif hasattr(module, "log_scale"):
            add("dp.flows.0.m", module.translate)
            use("Exp", add("onnx::Exp_0", -module.log_scale))
    return graph


def write_voice(path, graph, **settings):
    path.write_bytes(helper.make_model(graph).SerializeToString())
    path.with_name(f"{path.name}.json").write_text(json.dumps(SETTINGS | settings))
    return path
