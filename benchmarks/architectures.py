"""Export untrained networks of many architectures for XNNPACK, and count the right files.

Inputs are small and transformers have two narrow layers, which changes no operator.
"""

from functools import partial

import timm
import torch
import torchvision
import transformers
from flows import main

from ptekit import Model
from ptekit.models.weights import RANDOM, load_weights

TORCHVISION = """alexnet squeezenet1_1 resnet18 shufflenet_v2_x0_5 mobilenet_v2 mobilenet_v3_small mnasnet0_5 googlenet
    regnet_x_400mf convnext_tiny lraspp_mobilenet_v3_large deeplabv3_mobilenet_v3_large r3d_18 mc3_18
    ssdlite320_mobilenet_v3_large"""
TIMM = """test_byobnet test_convnext test_efficientnet test_efficientnet_gn test_efficientnet_evos test_mambaout
    test_nfnet test_resnet test_vit test_vit3 lcnet_035 repghostnet_050 edgenext_xx_small poolformer_s12 pvt_v2_b0"""
TEXT = """bert roberta distilbert albert electra deberta-v2 mpnet convbert roformer squeezebert gpt2 gpt_neox llama
    qwen2 gemma phi opt bloom"""
VISION = "vit deit beit dinov2 swin segformer yolos"
DETECTION = "detr conditional_detr table-transformer"
AUDIO = "wav2vec2 hubert wavlm data2vec-audio sew"

SMALL = {
    "hidden_size": 64,
    "embedding_size": 64,
    "word_embed_proj_dim": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "use_cache": False,
}


class Tensors(torch.nn.Module):
    """The stock flow takes only plain results."""

    def __init__(self, module, pick):
        super().__init__()
        self.module, self.pick = module, pick

    def forward(self, x):
        return self.pick(self.module(x))


def from_torchvision(name):
    options = {"weights_backbone": None} if "_mobilenet" in name else {}
    module = torchvision.models.get_model(name, **options)
    if name.startswith("ssd"):
        return Tensors(module, lambda found: found[0]["boxes"]), torch.rand(1, 3, 320, 320)
    return module, torch.randn(1, 3, 4, 32, 32) if name.endswith("_18") else torch.randn(1, 3, 96, 96)


def from_timm(name):
    module = timm.create_model(name)
    return module, torch.randn(1, *module.pretrained_cfg["input_size"])


def from_transformers(name, make_input):
    config = transformers.AutoConfig.for_model(name)
    own = {key: value for key, value in SMALL.items() if isinstance(getattr(config, key, None), int)}
    if name in ("swin", "segformer"):
        own = {"depths": [1] * 4}
    config = transformers.AutoConfig.for_model(name, **own, **({"image_size": [64, 64]} if name == "yolos" else {}))
    return Tensors(transformers.AutoModel.from_config(config), lambda result: result[0]), make_input(config)


def detector(name):
    backbone = transformers.ResNetConfig(depths=[1] * 4, hidden_sizes=[16] * 4, out_features=["stage4"])
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    config = transformers.AutoConfig.for_model(name, backbone_config=backbone, **sizes)
    module = transformers.AutoModelForObjectDetection.from_config(config)
    return Tensors(module, lambda found: (found.logits, found.pred_boxes)), torch.randn(1, 3, 96, 96)


def picture(config):
    size = getattr(config, "image_size", 64)
    return torch.randn(1, 3, *([size] * 2 if isinstance(size, int) else size))


def build(source, name):
    torch.manual_seed(0)
    module, x = source(name)
    return load_weights(Model(module.eval(), (x,)), RANDOM).module, (x,)


def models():
    sources = [
        (TEXT, partial(from_transformers, make_input=lambda config: torch.randint(5, 99, (1, 16)))),
        (VISION, partial(from_transformers, make_input=picture)),
        (AUDIO, partial(from_transformers, make_input=lambda config: torch.randn(1, 8000))),
        (DETECTION, detector),
        (TIMM, from_timm),
        (TORCHVISION, from_torchvision),
    ]
    return ((name, partial(build, source, name)) for names, source in sources for name in names.split())


if __name__ == "__main__":
    main(__doc__, models)
