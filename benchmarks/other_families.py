"""Models of families that no kernel was tuned on, to check that speed carries over. As in workloads.py."""

from collections.abc import Callable
from functools import partial

import torch
from workloads import Adapter, Workload, image_workload, normal


def from_timm(name: str) -> Workload:
    import timm

    return image_workload(timm.create_model(name), 224)


def t5_small() -> Workload:
    from transformers import T5Config, T5Model

    def run(t5: T5Model, ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return t5(ids, decoder_input_ids=targets, use_cache=False).last_hidden_state

    return Workload(
        Adapter(T5Model(T5Config()), run), lambda: tuple(torch.randint(30000, (1, n)) for n in (64, 16))
    )


def whisper_tiny() -> Workload:
    from transformers import WhisperConfig, WhisperModel

    encoder = WhisperModel(WhisperConfig()).encoder
    return Workload(Adapter(encoder, lambda model, mel: model(mel).last_hidden_state), normal((1, 80, 3000)))


def wav2vec2() -> Workload:
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    model = Wav2Vec2Model(Wav2Vec2Config(layerdrop=0))
    return Workload(Adapter(model, lambda model, wave: model(wave).last_hidden_state), normal((1, 32000)))


BUILDERS: dict[str, Callable[[], Workload]] = {
    "convnext": partial(from_timm, "convnext_tiny"),
    "densenet": partial(from_timm, "densenet121"),
    "efficientnet": partial(from_timm, "tf_efficientnet_b0"),
    "regnet": partial(from_timm, "regnety_016"),
    "swin": partial(from_timm, "swin_tiny_patch4_window7_224"),
    "vit": partial(from_timm, "vit_small_patch16_224"),
    "t5_small": t5_small,
    "wav2vec2": wav2vec2,
    "whisper_tiny": whisper_tiny,
}
