"""The structure of a captioner: its three parts, its training stages and its checkpoints.

`captioner.py` adds the losses and prediction.
"""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.model import BaseModel
from mmpretrain.registry import MODELS
from torch import Tensor

from vlc_mm.captioning.encoders import VLCFeatures
from vlc_mm.captioning.vocabulary import Vocabulary, Words
from vlc_mm.checkpoints import metadata
from vlc_mm.checkpoints.loading import summarise_keys
from vlc_mm.errors import InputError
from vlc_mm.models.preprocessor import VLCDataPreprocessor
from vlc_mm.models.tasks.self_describing import SharedMetadata

# The stages in training order, each with the parts that it trains.
STAGES = {
    'retrieval_frozen': ('retriever',),
    'retrieval_whole': ('retriever', 'image_encoder'),
    'mle': ('decoder',),
    'reinforce': ('decoder',),
}


class _CaptionerPreprocessor(VLCDataPreprocessor):
    """A preprocessor that also accepts cached `features` in place of images."""

    def forward(self, data: dict, training: bool = False) -> dict:
        if 'features' not in data:
            return super().forward(data, training)
        features = data['features']
        features = features if isinstance(features, Tensor) else torch.stack(features)
        features = features.to(self.device, non_blocking=True).to(self.mean.dtype)
        return {'images': None, 'features': features, 'data_samples': data['data_samples']}


class BaseCaptioner(BaseModel):
    """An image encoder, a retriever and a decoder, with all but one stage's parts frozen.

    Every stage builds all the parts, so that its checkpoint can start the next stage.

    Args:
        arguments: The arguments of `SelfRetrievalCaptioner` by name. Checkpoints store them.

    Attributes:
        retriever_has_backbone: Whether the retriever encodes images itself, as `VLCRetriever`
            does. Such a retriever is pretrained, so the retrieval stages are skipped.
        stages: The stages that this combination of parts goes through, in order.
    """

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(_CaptionerPreprocessor())
        self.arguments = metadata.storable(arguments)
        self.stage, self.vocab_size = arguments['stage'], arguments['vocab_size']
        self._build_parts(arguments['image_encoder'], arguments['retriever'], arguments['decoder'])
        self.stages = ['mle', 'reinforce'] if self.retriever_has_backbone else list(STAGES)
        if self.stage not in self.stages:
            raise InputError(f'model.stage is {self.stage!r}. Use one of {self.stages}.')
        for name, part in self.named_children():
            if name not in STAGES[self.stage]:
                part.requires_grad_(False)
        self._shared = SharedMetadata()
        self._source = 'The model'  # How error messages refer to the loaded weights.

    def _build_parts(self, image_encoder: Any, retriever: dict, decoder: dict) -> None:
        self.image_encoder: Any = image_encoder and MODELS.build(image_encoder)
        name = retriever['type']
        cls = name if isinstance(name, type) else MODELS.get(name)
        self.retriever_has_backbone = isinstance(cls, type) and issubclass(cls, VLCFeatures)
        if not (image_encoder or self.retriever_has_backbone):
            raise InputError('model.image_encoder is None. Set one, or use a VLCRetriever.')
        sizes = dict(vocab_size=self.vocab_size)
        if not self.retriever_has_backbone:
            retriever = dict(retriever, in_channels=self.image_encoder.width, **sizes)
        self.retriever = MODELS.build(retriever)
        decoder = dict(decoder, in_channels=self.feature_extractor.width, **sizes)
        self.decoder = MODELS.build({'type': 'TopDownDecoder', **decoder})

    @property
    def feature_extractor(self) -> Any:
        """The module that computes the decoder's input: the image encoder, or the retriever."""
        return self.retriever if self.image_encoder is None else self.image_encoder

    @property
    def shares_features(self) -> bool:
        """Whether the retriever and the decoder use the same image features."""
        return self.image_encoder is None or not self.retriever_has_backbone

    def train(self, mode: bool = True) -> 'BaseCaptioner':
        """Set training mode, but keep frozen parts, and all parts in REINFORCE, in eval mode."""
        super().train(mode)
        for name, part in self.named_children():
            # With dropout, REINFORCE would tune a different policy from the one that is tested.
            if name not in STAGES[self.stage] or self.stage == 'reinforce':
                part.eval()
        return self

    def encode_images(
        self, images: Tensor | None, features: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Compute the decoder's features and the retriever's embedding of each image.

        Args:
            images: Normalized images `(B, 3, H, W)`. They may be None if `features` is given and
                the model `shares_features`.
            features: The features `(B, P, C)`, if they are already computed.

        Returns:
            The features `(B, P, C)` at P spatial positions, and unit-length embeddings `(B, D)`.
        """
        features = self.feature_extractor(images) if features is None else features
        retriever_features = features if self.shares_features else self.retriever(images)
        return features, self.retriever.embed_images(retriever_features)

    # Released names.
    see = encode_images
    seeing_part = feature_extractor

    def embed_captions(self, captions: Sequence[Words]) -> Tensor:
        """Compute the retriever's unit-length embeddings `(N, D)` of N tokenized captions."""
        return self.retriever.embed_captions(captions, self.vocabulary)

    @property
    def trained_stages(self) -> list[str]:
        """The stages that these weights have been trained in, including one in progress."""
        return self._shared.entries.get('stages', [])

    @property
    def has_vocabulary(self) -> bool:
        """Whether a vocabulary has been set, by a checkpoint or by `CaptioningHook`."""
        return 'vocabulary' in self._shared.entries

    @property
    def vocabulary(self) -> Vocabulary:
        """The decoder's vocabulary. Reading it before it is set raises an `InputError`."""
        if not self.has_vocabulary:
            raise InputError('No vocabulary is set. Load a checkpoint, or add CaptioningHook.')
        return self._shared.entries['vocabulary']

    @vocabulary.setter
    def vocabulary(self, vocabulary: Vocabulary) -> None:
        if len(vocabulary) > self.vocab_size:
            raise InputError(
                f'The vocabulary has {len(vocabulary)} tokens, but the model has room for only '
                f'{self.vocab_size}. Raise model.vocab_size in every stage.'
            )
        self._shared.entries['vocabulary'] = vocabulary

    def require_stage(self, stage: str) -> None:
        """Raise an `InputError` unless the weights have been trained in `stage`."""
        if stage not in self.trained_stages:
            raise InputError(
                f'{self._source} has not been through the stage {stage!r}. Train that stage and '
                'use its checkpoint (as load_from, to train on). tools/train.py --chain runs all.'
            )

    def begin_stage(self) -> None:
        """Check that the previous stage has been trained, and record the current one.

        Later stages are dropped from the record, because what they learned will no longer fit
        the parts that this stage changes.
        """
        if index := self.stages.index(self.stage):
            self.require_stage(self.stages[index - 1])
        elif self.retriever_has_backbone and not (self.retriever.pretrained or self.trained_stages):
            raise InputError('The retriever is untrained. Set model.retriever.pretrained.')
        earlier = list(STAGES)[: list(STAGES).index(self.stage)]
        kept = [stage for stage in self.trained_stages if stage in earlier]
        self._shared.entries['stages'] = [*kept, self.stage]

    def get_extra_state(self) -> Tensor:
        """Pack the config, the trained stages and the vocabulary for the state dict."""
        return metadata.pack(
            room=8192 + 48 * self.vocab_size,
            task=type(self).__name__,
            model={'type': type(self).__name__, **self.arguments},
            stages=self.trained_stages,
            words=self.vocabulary.words if self.has_vocabulary else None,
        )

    def set_extra_state(self, state: Tensor) -> None:
        """Restore the trained stages and the vocabulary that `get_extra_state` packed."""
        fields = metadata.unpack(state, self._source)
        self._shared.entries['stages'] = fields['stages']
        if fields['words'] is not None:
            self.vocabulary = Vocabulary(fields['words'])

    def _load_from_state_dict(self, state: dict, prefix: str, info: dict, *args: Any) -> None:
        if prefix == '':
            self._source = info.get('source', 'The checkpoint')
            self._adapt_and_check(state)
        super()._load_from_state_dict(state, prefix, info, *args)

    def _adapt_and_check(self, state: dict) -> None:
        """Apply to `state` the two changes allowed between stages, and refuse any other."""
        packed = state.get(metadata.KEY)
        fields = {} if packed is None else metadata.unpack(packed, self._source)
        if 'stages' not in fields:
            raise InputError(
                f"{self._source} is not a captioner's checkpoint. Give other weights as "
                'model.image_encoder.pretrained or model.retriever.pretrained.'
            )
        # A config may swap the retriever, unless the decoder was trained on its features.
        if self.retriever.pretrained and self.image_encoder is not None:
            self.retriever.init_weights()
            for key in [key for key in state if key.startswith('retriever.')]:
                del state[key]
            state.update(self.retriever.state_dict(prefix='retriever.'))
        expected = self.state_dict()
        # The decoder is untrained before MLE, so that stage may turn on `centre_features`.
        if 'mle' not in fields['stages'] and 'decoder.feature_mean' in expected:
            state.setdefault('decoder.feature_mean', expected['decoder.feature_mean'])
        shapes = [{key: value.shape for key, value in side.items()} for side in (expected, state)]
        differing = {key for key, _ in shapes[0].items() ^ shapes[1].items()}
        if mismatches := sorted(key for key in differing if not key.endswith(metadata.KEY)):
            raise InputError(
                f'{self._source} does not fit this model at {summarise_keys(mismatches)}. Give '
                'every stage the same image_encoder, retriever, decoder and vocab_size.'
            )
