"""A captioner's parts, its stages, and what its checkpoints say about themselves."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.model import BaseModel
from mmpretrain.registry import MODELS
from torch import Tensor

from vlc_mm.captioning.encoders import VLCFeatures
from vlc_mm.captioning.scores.cider import Words
from vlc_mm.captioning.vocabulary import Vocabulary
from vlc_mm.checkpoints import metadata
from vlc_mm.errors import InputError
from vlc_mm.models.preprocessor import VLCDataPreprocessor
from vlc_mm.models.tasks.base import SharedMetadata

# Each stage in its order, with the parts that it trains.
STAGES = {
    'retrieval_frozen': ('retriever',),
    'retrieval_whole': ('retriever', 'image_encoder'),
    'mle': ('decoder',),
    'reinforce': ('decoder',),
}


class _Preprocessor(VLCDataPreprocessor):
    def forward(self, data: dict, training: bool = False) -> dict:
        if 'features' not in data:
            return super().forward(data, training)
        features = data['features']
        features = features if isinstance(features, Tensor) else torch.stack(features)
        features = features.to(self.device, non_blocking=True).to(self.mean.dtype)
        return {'images': None, 'features': features, 'data_samples': data['data_samples']}


class BaseCaptioner(BaseModel):
    """Every stage holds all the parts, so each checkpoint starts the next stage."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(_Preprocessor())
        self.arguments = metadata.storable(arguments)
        self.stage, self.vocab_size = arguments['stage'], arguments['vocab_size']
        encoder, retriever = arguments['image_encoder'], dict(arguments['retriever'])
        self.image_encoder: Any = encoder and MODELS.build(encoder)
        kind = (
            retriever['type']
            if isinstance(retriever['type'], type)
            else MODELS.get(retriever['type'])
        )
        self.retriever_sees = isinstance(kind, type) and issubclass(kind, VLCFeatures)
        if not (encoder or self.retriever_sees):
            raise InputError('model.image_encoder is None. Set one, or use a VLCRetriever.')
        if not self.retriever_sees:
            retriever.update(in_channels=self.image_encoder.width, vocab_size=self.vocab_size)
        self.retriever = MODELS.build(retriever)
        sizes = dict(in_channels=self.seeing_part.width, vocab_size=self.vocab_size)
        self.decoder = MODELS.build({'type': 'TopDownDecoder', **arguments['decoder'], **sizes})
        self.stages = [s for s in STAGES if not (self.retriever_sees and 'retriever' in STAGES[s])]
        if self.stage not in self.stages:
            raise InputError(f'model.stage is {self.stage!r}. Use one of {self.stages}.')
        for name, part in self.named_children():
            if name not in STAGES[self.stage]:
                part.requires_grad_(False)
        self._shared = SharedMetadata()
        self._source = 'The model'

    @property
    def seeing_part(self) -> Any:
        return self.retriever if self.image_encoder is None else self.image_encoder

    @property
    def shares_features(self) -> bool:
        return self.image_encoder is None or not self.retriever_sees

    def train(self, mode: bool = True) -> 'BaseCaptioner':
        super().train(mode)
        for name, part in self.named_children():
            # With dropout, REINFORCE would tune another policy than the one that is tested.
            if name not in STAGES[self.stage] or self.stage == 'reinforce':
                part.eval()
        return self

    def see(self, images: Tensor | None, features: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Features `(B, P, C)`, unless they are given, and the retriever's vectors `(B, D)`."""
        features = self.seeing_part(images) if features is None else features
        own = features if self.shares_features else self.retriever(images)
        return features, self.retriever.embed_images(own)

    def embed_captions(self, captions: Sequence[Words]) -> Tensor:
        return self.retriever.embed_captions(captions, self.vocabulary)

    @property
    def trained_stages(self) -> list[str]:
        return self._shared.facts.get('stages', [])

    @property
    def has_vocabulary(self) -> bool:
        return 'vocabulary' in self._shared.facts

    @property
    def vocabulary(self) -> Vocabulary:
        if not self.has_vocabulary:
            raise InputError(
                'The model has no vocabulary. Load a checkpoint, or add CaptioningHook.'
            )
        return self._shared.facts['vocabulary']

    @vocabulary.setter
    def vocabulary(self, vocabulary: Vocabulary) -> None:
        if len(vocabulary) > self.vocab_size:
            raise InputError(
                f'The vocabulary has {len(vocabulary)} tokens, and the model room for '
                f'{self.vocab_size}. Raise model.vocab_size in every stage.'
            )
        self._shared.facts['vocabulary'] = vocabulary

    def require_stage(self, stage: str) -> None:
        if stage not in self.trained_stages:
            raise InputError(
                f'{self._source} has not been through the stage {stage!r}. Train that first, and '
                'give its checkpoint (to train from it, as load_from). With --chain, '
                'tools/train.py runs all the stages.'
            )

    def begin_stage(self) -> None:
        if place := self.stages.index(self.stage):
            self.require_stage(self.stages[place - 1])
        elif self.retriever_sees and not (self.retriever.pretrained or self.trained_stages):
            raise InputError('The retriever is untrained. Set model.retriever.pretrained.')
        # What a later stage learned no longer fits the parts that this one changes.
        earlier = [*STAGES][: [*STAGES].index(self.stage)]
        self._shared.facts['stages'] = [s for s in self.trained_stages if s in earlier] + [
            self.stage
        ]

    def get_extra_state(self) -> Tensor:
        return metadata.pack(
            room=8192 + 48 * self.vocab_size,
            task=type(self).__name__,
            model={'type': type(self).__name__, **self.arguments},
            stages=self.trained_stages,
            words=self.vocabulary.words if self.has_vocabulary else None,
        )

    def set_extra_state(self, state: Tensor) -> None:
        fields = metadata.unpack(state, self._source)
        self._shared.facts['stages'] = fields['stages']
        if fields['words'] is not None:
            self.vocabulary = Vocabulary(fields['words'])

    def _load_from_state_dict(
        self, state: dict, prefix: str, local_metadata: dict, *rest: Any
    ) -> None:
        if prefix == '':
            self._source = local_metadata.get('source', 'The checkpoint')
            self._require_fit(state)
        super()._load_from_state_dict(state, prefix, local_metadata, *rest)

    def _require_fit(self, state: dict) -> None:
        packed = state.get(metadata.KEY)
        if packed is None or 'stages' not in metadata.unpack(packed, self._source):
            raise InputError(
                f"{self._source} is not a captioner's checkpoint. Give other weights as "
                'model.image_encoder.pretrained or model.retriever.pretrained.'
            )
        # A config may swap the retriever, unless the decoder was trained on its patches.
        if self.retriever.pretrained and self.image_encoder is not None:
            self.retriever.init_weights()
            for key in [key for key in state if key.startswith('retriever.')]:
                del state[key]
            state.update(self.retriever.state_dict(prefix='retriever.'))
        own = {k: v for k, v in self.state_dict().items() if not k.endswith(metadata.KEY)}
        # Until MLE the decoder is untrained, so that stage may be the first to centre features.
        is_untrained = 'mle' not in metadata.unpack(packed, self._source)['stages']
        if is_untrained and (key := 'decoder.feature_mean') in own:
            state.setdefault(key, own[key])
        unfit = [key for key in own if key not in state or state[key].shape != own[key].shape]
        unfit += [key for key in state if key not in own and not key.endswith(metadata.KEY)]
        if unfit:
            raise InputError(
                f'{self._source} does not fit this model at {unfit[0]}. Give every stage the same '
                'image_encoder, retriever, decoder and vocab_size.'
            )
