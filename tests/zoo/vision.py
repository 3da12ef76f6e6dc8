"""Classifiers from timm and torchvision."""

from functools import partial

import timm
import torch
from torchvision import models
from torchvision.models import convnext, efficientnet, swin_transformer, video

from tests.zoo.entry import CLASSES, B, Entry, classes, classifier_loss


def _entry(library, make, *shape):
    return Entry(library, "vision", lambda: (make(), (torch.randn(B, 3, *shape), classes()), classifier_loss))


def from_timm(model, size, **options):
    make = partial(timm.create_model, model) if isinstance(model, str) else model
    return _entry("timm", lambda: make(num_classes=CLASSES, **options), size, size)


def from_torchvision(make, size, **options):
    return _entry("torchvision", lambda: make(num_classes=CLASSES, **options), size, size)


def _efficientnet(**options):
    stages = [efficientnet.FusedMBConvConfig(2, 3, 1, 8, 8, 1), efficientnet.MBConvConfig(2, 3, 2, 8, 16, 2)]
    return models.EfficientNet(stages, dropout=0.0, stochastic_depth_prob=0.0, **options)


def _video_resnet():
    makers = [video.resnet.Conv2Plus1D] * 4
    return video.VideoResNet(video.resnet.BasicBlock, makers, [1] * 4, video.resnet.R2Plus1dStem, num_classes=CLASSES)


PATCHES = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2}
# fmt: off
MODELS = {
    "timm-deit": from_timm("deit_tiny_distilled_patch16_224", 16, **PATCHES),
    "timm-eva02": from_timm("eva02_tiny_patch14_224", 16, **PATCHES),
    "timm-cait": from_timm("cait_xxs24_224", 16, **PATCHES),
    "timm-xcit": from_timm("xcit_nano_12_p8_224", 16, **PATCHES | {"patch_size": 8}),
    "timm-swin": from_timm("swin_tiny_patch4_window7_224", 32, img_size=32, embed_dim=8, depths=(2, 1),
                           num_heads=(2, 2), window_size=4, drop_path_rate=0.0),
    "timm-mixer": from_timm(timm.models.MlpMixer, 16, img_size=16, patch_size=4, embed_dim=16, num_blocks=2),
    "timm-poolformer": from_timm(timm.models.MetaFormer, 32, depths=(1, 1), dims=(8, 16)),
    "timm-convnextv2": from_timm("convnextv2_atto", 64, depths=(1, 1, 1, 1), dims=(8, 8, 16, 16)),
    "timm-nfnet": from_timm("test_nfnet", 32),
    "timm-efficientnet": from_timm("test_efficientnet", 64),
    "tv-resnet": from_torchvision(models.ResNet, 64, block=models.resnet.BasicBlock, layers=[1] * 4),
    "tv-densenet": from_torchvision(models.DenseNet, 32, growth_rate=4, block_config=(2, 2), num_init_features=8),
    "tv-mobilenet-v3": from_torchvision(models.mobilenet_v3_small, 64, width_mult=0.25, dropout=0.0),
    "tv-shufflenet": from_torchvision(models.ShuffleNetV2, 64, stages_repeats=[2] * 3,
                                      stages_out_channels=[8, 8, 16, 16, 16]),
    "tv-efficientnet": from_torchvision(_efficientnet, 16),
    "tv-squeezenet": from_torchvision(models.squeezenet1_1, 32, dropout=0.0),
    "tv-convnext": from_torchvision(models.ConvNeXt, 16, block_setting=[convnext.CNBlockConfig(8, 16, 1),
                                                                        convnext.CNBlockConfig(16, None, 1)]),
    "tv-vit": from_torchvision(models.VisionTransformer, 16, image_size=16, patch_size=4, num_layers=2, num_heads=2,
                               hidden_dim=16, mlp_dim=24),
    "tv-swin": from_torchvision(swin_transformer.SwinTransformer, 32, patch_size=[4, 4], embed_dim=8, depths=[2, 1],
                                num_heads=[2, 2], window_size=[4, 4], stochastic_depth_prob=0.0),
    "tv-r2plus1d": _entry("torchvision", _video_resnet, 2, 16, 16)._replace(kind="video"),
}
# fmt: on
