"""Image captioning by self-retrieval ("Show, Tell and Discriminate", Liu et al., 2018).

A caption is rewarded for matching its references, and for letting a retriever find its image among
others. One model, `captioner.SelfRetrievalCaptioner`, has three parts: an image encoder
(`encoders.py`), a retriever (`retrievers.py`) and a caption decoder (`decoder.py`). It is trained
in stages, each of which starts from the checkpoint of the one before:

1. 'retrieval_frozen' and then 'retrieval_whole' train the retriever, first without and then with
   the image encoder, on a hinge loss against the hardest negative image (`negatives.py`).
2. 'mle' trains the decoder by maximum likelihood, with scheduled sampling.
3. 'reinforce' samples captions (`generation.py`) and fine-tunes the decoder on CIDEr-D plus the
   retrieval reward (`reward.py`). Unlabeled images are used as mined negatives (`negatives.py`).

Start reading at `captioner.py`, which has each stage's loss and prediction. Around it:

- `base.py` builds and freezes the parts, and checks that a checkpoint fits the stage.
- `hook.py` prepares a stage from the training data. It builds the vocabulary (`vocabulary.py`),
  caches image features (`feature_extraction.py`) and mines the negatives.
- `dataset.py` yields each image with all its captions, and in stage 3 an unlabeled image too.
- `metrics.py` evaluates a model, with the n-gram scores in `scores/`.

This file imports nothing, so that the scores and `vocabulary.py` can be used without torch.
"""
