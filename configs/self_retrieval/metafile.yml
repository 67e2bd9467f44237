Collections:
  - Name: Self-retrieval captioning
    Paper:
      Title: "Show, Tell and Discriminate: Image Captioning by Self-retrieval with Partially Labeled Data"
    README: README.md

# No weights are published, so there are no metrics. A `Task` picks MMPretrain's inferencer;
# a model that none of them fits has no `Results`.
Models:
  - Name: resnet101_coco_1_retrieval_frozen
    In Collection: Self-retrieval captioning
    Config: configs/self_retrieval/resnet101_coco_1_retrieval_frozen.py
  - Name: resnet101_coco_2_retrieval_whole
    In Collection: Self-retrieval captioning
    Config: configs/self_retrieval/resnet101_coco_2_retrieval_whole.py
  - Name: resnet101_coco_3_mle
    In Collection: Self-retrieval captioning
    Config: configs/self_retrieval/resnet101_coco_3_mle.py
    Results: [{Task: Image Caption, Dataset: COCO, Metrics: null}]
  - Name: resnet101_coco_4_reinforce
    In Collection: Self-retrieval captioning
    Config: configs/self_retrieval/resnet101_coco_4_reinforce.py
    Results: [{Task: Image Caption, Dataset: COCO, Metrics: null}]
  - Name: resnet18_small_1_retrieval_frozen
    In Collection: Self-retrieval captioning
    Config: configs/self_retrieval/resnet18_small_1_retrieval_frozen.py
  - Name: resnet18_small_2_retrieval_whole
    In Collection: Self-retrieval captioning
    Config: configs/self_retrieval/resnet18_small_2_retrieval_whole.py
  - Name: resnet18_small_3_mle
    In Collection: Self-retrieval captioning
    Config: configs/self_retrieval/resnet18_small_3_mle.py
    Results: [{Task: Image Caption, Dataset: Flickr8k, Metrics: null}]
  - Name: resnet18_small_4_reinforce
    In Collection: Self-retrieval captioning
    Config: configs/self_retrieval/resnet18_small_4_reinforce.py
    Results: [{Task: Image Caption, Dataset: Flickr8k, Metrics: null}]
  - Name: tiny_scenes_1_retrieval_frozen
    In Collection: Self-retrieval captioning
    Config: configs/self_retrieval/tiny_scenes_1_retrieval_frozen.py
  - Name: tiny_scenes_2_retrieval_whole
    In Collection: Self-retrieval captioning
    Config: configs/self_retrieval/tiny_scenes_2_retrieval_whole.py
  - Name: tiny_scenes_3_mle
    In Collection: Self-retrieval captioning
    Config: configs/self_retrieval/tiny_scenes_3_mle.py
    Results: [{Task: Image Caption, Dataset: Generated scenes, Metrics: null}]
  - Name: tiny_scenes_4_reinforce
    In Collection: Self-retrieval captioning
    Config: configs/self_retrieval/tiny_scenes_4_reinforce.py
    Results: [{Task: Image Caption, Dataset: Generated scenes, Metrics: null}]
  - Name: tiny_scenes_vlc_1_retrieval
    In Collection: Self-retrieval captioning
    Config: configs/self_retrieval/tiny_scenes_vlc_1_retrieval.py
  - Name: tiny_scenes_vlc_2_mle
    In Collection: Self-retrieval captioning
    Config: configs/self_retrieval/tiny_scenes_vlc_2_mle.py
    Results: [{Task: Image Caption, Dataset: Generated scenes, Metrics: null}]
  - Name: tiny_scenes_vlc_reinforce
    In Collection: Self-retrieval captioning
    Config: configs/self_retrieval/tiny_scenes_vlc_reinforce.py
    Results: [{Task: Image Caption, Dataset: Generated scenes, Metrics: null}]
  - Name: vlc_coco_1_mle
    In Collection: Self-retrieval captioning
    Config: configs/self_retrieval/vlc_coco_1_mle.py
    Results: [{Task: Image Caption, Dataset: COCO, Metrics: null}]
  - Name: vlc_coco_2_reinforce
    In Collection: Self-retrieval captioning
    Config: configs/self_retrieval/vlc_coco_2_reinforce.py
    Results: [{Task: Image Caption, Dataset: COCO, Metrics: null}]
