Collections:
  - Name: VLC
    Paper:
      Title: Training Vision-Language Transformers from Captions
    README: README.md

# No weights are published.
Models:
  - Name: vlc_base_pretrain
    In Collection: VLC
    Config: configs/vlc/vlc_base_pretrain.py
  - Name: vlc_large_pretrain
    In Collection: VLC
    Config: configs/vlc/vlc_large_pretrain.py
  - Name: vlc_base_grounding_refcoco
    In Collection: VLC
    Config: configs/vlc/vlc_base_grounding_refcoco.py
  - Name: vlc_large_grounding_refcoco
    In Collection: VLC
    Config: configs/vlc/vlc_large_grounding_refcoco.py
  - Name: vlc_base_grounding_from_mae
    In Collection: VLC
    Config: configs/vlc/vlc_base_grounding_from_mae.py
  - Name: vlc_tiny_pretrain_scenes
    In Collection: VLC
    Config: configs/vlc/vlc_tiny_pretrain_scenes.py
  - Name: vlc_tiny_grounding_scenes
    In Collection: VLC
    Config: configs/vlc/vlc_tiny_grounding_scenes.py
  - Name: vlc_base_pretrain_4m
    In Collection: VLC
    Config: configs/vlc/vlc_base_pretrain_4m.py
  - Name: vlc_base_pretrain_5m6
    In Collection: VLC
    Config: configs/vlc/vlc_base_pretrain_5m6.py
  - Name: vlc_large_pretrain_4m
    In Collection: VLC
    Config: configs/vlc/vlc_large_pretrain_4m.py
  - Name: vlc_large_pretrain_5m6
    In Collection: VLC
    Config: configs/vlc/vlc_large_pretrain_5m6.py
  - Name: vlc_large_pretrain_sharded
    In Collection: VLC
    Config: configs/vlc/vlc_large_pretrain_sharded.py
