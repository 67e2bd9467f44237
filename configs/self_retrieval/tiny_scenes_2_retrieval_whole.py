# Stage 2 on synthetic scenes: train the retriever together with the tiny ResNet.
_base_ = './tiny_scenes_1_retrieval_frozen.py'

previous_stage = 'vlc_mm::self_retrieval/tiny_scenes_1_retrieval_frozen.py'
model = dict(stage='retrieval_whole')
train_cfg = dict(max_epochs=12)
