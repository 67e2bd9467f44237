Collections:
  - Name: VLC
    Paper:
      Title: Training Vision-Language Transformers from Captions
    README: README.md

# No weights are published, so there are no metrics. A `Task` picks MMPretrain's inferencer;
# a model that none of them fits has no `Results`.
Models:
  - Name: vilt_b32_nlvr2
    In Collection: VLC
    Config: configs/vlc/vilt_b32_nlvr2.py
    Results: [{Task: NLVR, Dataset: NLVR2, Metrics: null}]
  - Name: vilt_b32_retrieval_coco
    In Collection: VLC
    Config: configs/vlc/vilt_b32_retrieval_coco.py
  - Name: vilt_b32_retrieval_flickr30k
    In Collection: VLC
    Config: configs/vlc/vilt_b32_retrieval_flickr30k.py
  - Name: vilt_b32_vqa
    In Collection: VLC
    Config: configs/vlc/vilt_b32_vqa.py
    Results: [{Task: Visual Question Answering, Dataset: VQAv2, Metrics: null}]
  - Name: vlc_base_aokvqa
    In Collection: VLC
    Config: configs/vlc/vlc_base_aokvqa.py
    Results: [{Task: Visual Question Answering, Dataset: A-OKVQA, Metrics: null}]
  - Name: vlc_base_grounding_fast
    In Collection: VLC
    Config: configs/vlc/vlc_base_grounding_fast.py
    Results: [{Task: Visual Grounding, Dataset: RefCOCO, Metrics: null}]
  - Name: vlc_base_grounding_flickr30k_entities
    In Collection: VLC
    Config: configs/vlc/vlc_base_grounding_flickr30k_entities.py
    Results: [{Task: Visual Grounding, Dataset: Flickr30k Entities, Metrics: null}]
  - Name: vlc_base_grounding_from_mae
    In Collection: VLC
    Config: configs/vlc/vlc_base_grounding_from_mae.py
    Results: [{Task: Visual Grounding, Dataset: RefCOCO, Metrics: null}]
  - Name: vlc_base_grounding_grefcoco
    In Collection: VLC
    Config: configs/vlc/vlc_base_grounding_grefcoco.py
    Results: [{Task: Visual Grounding, Dataset: gRefCOCO, Metrics: null}]
  - Name: vlc_base_grounding_grefcoco_mdetr
    In Collection: VLC
    Config: configs/vlc/vlc_base_grounding_grefcoco_mdetr.py
    Results: [{Task: Visual Grounding, Dataset: gRefCOCO, Metrics: null}]
  - Name: vlc_base_grounding_refcoco
    In Collection: VLC
    Config: configs/vlc/vlc_base_grounding_refcoco.py
    Results: [{Task: Visual Grounding, Dataset: RefCOCO, Metrics: null}]
  - Name: vlc_base_grounding_refcoco_from_vilt
    In Collection: VLC
    Config: configs/vlc/vlc_base_grounding_refcoco_from_vilt.py
    Results: [{Task: Visual Grounding, Dataset: RefCOCO, Metrics: null}]
  - Name: vlc_base_grounding_refcoco_from_vit
    In Collection: VLC
    Config: configs/vlc/vlc_base_grounding_refcoco_from_vit.py
    Results: [{Task: Visual Grounding, Dataset: RefCOCO, Metrics: null}]
  - Name: vlc_base_imagenet
    In Collection: VLC
    Config: configs/vlc/vlc_base_imagenet.py
    Results: [{Task: Image Classification, Dataset: ImageNet-1k, Metrics: null}]
  - Name: vlc_base_kilogram
    In Collection: VLC
    Config: configs/vlc/vlc_base_kilogram.py
  - Name: vlc_base_nlvr2
    In Collection: VLC
    Config: configs/vlc/vlc_base_nlvr2.py
    Results: [{Task: NLVR, Dataset: NLVR2, Metrics: null}]
  - Name: vlc_base_pretrain
    In Collection: VLC
    Config: configs/vlc/vlc_base_pretrain.py
  - Name: vlc_base_pretrain_4m
    In Collection: VLC
    Config: configs/vlc/vlc_base_pretrain_4m.py
  - Name: vlc_base_pretrain_4m_from_random
    In Collection: VLC
    Config: configs/vlc/vlc_base_pretrain_4m_from_random.py
  - Name: vlc_base_pretrain_4m_from_vilt
    In Collection: VLC
    Config: configs/vlc/vlc_base_pretrain_4m_from_vilt.py
  - Name: vlc_base_pretrain_4m_from_vit
    In Collection: VLC
    Config: configs/vlc/vlc_base_pretrain_4m_from_vit.py
  - Name: vlc_base_pretrain_4m_itm
    In Collection: VLC
    Config: configs/vlc/vlc_base_pretrain_4m_itm.py
  - Name: vlc_base_pretrain_4m_mim_itm
    In Collection: VLC
    Config: configs/vlc/vlc_base_pretrain_4m_mim_itm.py
  - Name: vlc_base_pretrain_4m_mlm
    In Collection: VLC
    Config: configs/vlc/vlc_base_pretrain_4m_mlm.py
  - Name: vlc_base_pretrain_4m_mlm_itm
    In Collection: VLC
    Config: configs/vlc/vlc_base_pretrain_4m_mlm_itm.py
  - Name: vlc_base_pretrain_4m_mlm_mim
    In Collection: VLC
    Config: configs/vlc/vlc_base_pretrain_4m_mlm_mim.py
  - Name: vlc_base_pretrain_5m6
    In Collection: VLC
    Config: configs/vlc/vlc_base_pretrain_5m6.py
  - Name: vlc_base_pretrain_fast
    In Collection: VLC
    Config: configs/vlc/vlc_base_pretrain_fast.py
  - Name: vlc_base_pretrain_one_node
    In Collection: VLC
    Config: configs/vlc/vlc_base_pretrain_one_node.py
  - Name: vlc_base_pretrain_release
    In Collection: VLC
    Config: configs/vlc/vlc_base_pretrain_release.py
  - Name: vlc_base_retrieval_coco
    In Collection: VLC
    Config: configs/vlc/vlc_base_retrieval_coco.py
  - Name: vlc_base_retrieval_coco_shortlist
    In Collection: VLC
    Config: configs/vlc/vlc_base_retrieval_coco_shortlist.py
  - Name: vlc_base_retrieval_flickr30k
    In Collection: VLC
    Config: configs/vlc/vlc_base_retrieval_flickr30k.py
  - Name: vlc_base_retrieval_from_mae
    In Collection: VLC
    Config: configs/vlc/vlc_base_retrieval_from_mae.py
  - Name: vlc_base_vqa
    In Collection: VLC
    Config: configs/vlc/vlc_base_vqa.py
    Results: [{Task: Visual Question Answering, Dataset: VQAv2, Metrics: null}]
  - Name: vlc_base_vqa_custom
    In Collection: VLC
    Config: configs/vlc/vlc_base_vqa_custom.py
    Results: [{Task: Visual Question Answering, Dataset: Custom, Metrics: null}]
  - Name: vlc_base_winoground
    In Collection: VLC
    Config: configs/vlc/vlc_base_winoground.py
  - Name: vlc_base_winoground_itm
    In Collection: VLC
    Config: configs/vlc/vlc_base_winoground_itm.py
  - Name: vlc_large_aokvqa
    In Collection: VLC
    Config: configs/vlc/vlc_large_aokvqa.py
    Results: [{Task: Visual Question Answering, Dataset: A-OKVQA, Metrics: null}]
  - Name: vlc_large_grounding_refcoco
    In Collection: VLC
    Config: configs/vlc/vlc_large_grounding_refcoco.py
    Results: [{Task: Visual Grounding, Dataset: RefCOCO, Metrics: null}]
  - Name: vlc_large_grounding_refcoco_from_vit
    In Collection: VLC
    Config: configs/vlc/vlc_large_grounding_refcoco_from_vit.py
    Results: [{Task: Visual Grounding, Dataset: RefCOCO, Metrics: null}]
  - Name: vlc_large_imagenet
    In Collection: VLC
    Config: configs/vlc/vlc_large_imagenet.py
    Results: [{Task: Image Classification, Dataset: ImageNet-1k, Metrics: null}]
  - Name: vlc_large_kilogram
    In Collection: VLC
    Config: configs/vlc/vlc_large_kilogram.py
  - Name: vlc_large_nlvr2
    In Collection: VLC
    Config: configs/vlc/vlc_large_nlvr2.py
    Results: [{Task: NLVR, Dataset: NLVR2, Metrics: null}]
  - Name: vlc_large_pretrain
    In Collection: VLC
    Config: configs/vlc/vlc_large_pretrain.py
  - Name: vlc_large_pretrain_4m
    In Collection: VLC
    Config: configs/vlc/vlc_large_pretrain_4m.py
  - Name: vlc_large_pretrain_4m_from_random
    In Collection: VLC
    Config: configs/vlc/vlc_large_pretrain_4m_from_random.py
  - Name: vlc_large_pretrain_4m_from_vit
    In Collection: VLC
    Config: configs/vlc/vlc_large_pretrain_4m_from_vit.py
  - Name: vlc_large_pretrain_4m_itm
    In Collection: VLC
    Config: configs/vlc/vlc_large_pretrain_4m_itm.py
  - Name: vlc_large_pretrain_4m_mim_itm
    In Collection: VLC
    Config: configs/vlc/vlc_large_pretrain_4m_mim_itm.py
  - Name: vlc_large_pretrain_4m_mlm
    In Collection: VLC
    Config: configs/vlc/vlc_large_pretrain_4m_mlm.py
  - Name: vlc_large_pretrain_4m_mlm_itm
    In Collection: VLC
    Config: configs/vlc/vlc_large_pretrain_4m_mlm_itm.py
  - Name: vlc_large_pretrain_4m_mlm_mim
    In Collection: VLC
    Config: configs/vlc/vlc_large_pretrain_4m_mlm_mim.py
  - Name: vlc_large_pretrain_5m6
    In Collection: VLC
    Config: configs/vlc/vlc_large_pretrain_5m6.py
  - Name: vlc_large_pretrain_release
    In Collection: VLC
    Config: configs/vlc/vlc_large_pretrain_release.py
  - Name: vlc_large_pretrain_sharded
    In Collection: VLC
    Config: configs/vlc/vlc_large_pretrain_sharded.py
  - Name: vlc_large_retrieval_coco
    In Collection: VLC
    Config: configs/vlc/vlc_large_retrieval_coco.py
  - Name: vlc_large_retrieval_coco_shortlist
    In Collection: VLC
    Config: configs/vlc/vlc_large_retrieval_coco_shortlist.py
  - Name: vlc_large_retrieval_flickr30k
    In Collection: VLC
    Config: configs/vlc/vlc_large_retrieval_flickr30k.py
  - Name: vlc_large_vqa
    In Collection: VLC
    Config: configs/vlc/vlc_large_vqa.py
    Results: [{Task: Visual Question Answering, Dataset: VQAv2, Metrics: null}]
  - Name: vlc_large_winoground
    In Collection: VLC
    Config: configs/vlc/vlc_large_winoground.py
  - Name: vlc_large_winoground_itm
    In Collection: VLC
    Config: configs/vlc/vlc_large_winoground_itm.py
  - Name: vlc_siglip_grounding
    In Collection: VLC
    Config: configs/vlc/vlc_siglip_grounding.py
    Results: [{Task: Visual Grounding, Dataset: RefCOCO, Metrics: null}]
  - Name: vlc_siglip_grounding_multi
    In Collection: VLC
    Config: configs/vlc/vlc_siglip_grounding_multi.py
    Results: [{Task: Visual Grounding, Dataset: RefCOCO, Metrics: null}]
  - Name: vlc_siglip_grounding_untrained
    In Collection: VLC
    Config: configs/vlc/vlc_siglip_grounding_untrained.py
    Results: [{Task: Visual Grounding, Dataset: RefCOCO, Metrics: null}]
  - Name: vlc_small_grounding
    In Collection: VLC
    Config: configs/vlc/vlc_small_grounding.py
    Results: [{Task: Visual Grounding, Dataset: RefCOCO, Metrics: null}]
  - Name: vlc_small_pretrain
    In Collection: VLC
    Config: configs/vlc/vlc_small_pretrain.py
  - Name: vlc_tiny_classification_scenes
    In Collection: VLC
    Config: configs/vlc/vlc_tiny_classification_scenes.py
    Results: [{Task: Image Classification, Dataset: Generated scenes, Metrics: null}]
  - Name: vlc_tiny_generation_scenes
    In Collection: VLC
    Config: configs/vlc/vlc_tiny_generation_scenes.py
    Results: [{Task: Visual Question Answering, Dataset: Generated scenes, Metrics: null}]
  - Name: vlc_tiny_grounding_multi_scenes
    In Collection: VLC
    Config: configs/vlc/vlc_tiny_grounding_multi_scenes.py
    Results: [{Task: Visual Grounding, Dataset: Generated scenes, Metrics: null}]
  - Name: vlc_tiny_grounding_scenes
    In Collection: VLC
    Config: configs/vlc/vlc_tiny_grounding_scenes.py
    Results: [{Task: Visual Grounding, Dataset: Generated scenes, Metrics: null}]
  - Name: vlc_tiny_nlvr_scenes
    In Collection: VLC
    Config: configs/vlc/vlc_tiny_nlvr_scenes.py
    Results: [{Task: NLVR, Dataset: Generated scenes, Metrics: null}]
  - Name: vlc_tiny_pretrain_scenes
    In Collection: VLC
    Config: configs/vlc/vlc_tiny_pretrain_scenes.py
  - Name: vlc_tiny_retrieval_scenes
    In Collection: VLC
    Config: configs/vlc/vlc_tiny_retrieval_scenes.py
  - Name: vlc_tiny_vqa_scenes
    In Collection: VLC
    Config: configs/vlc/vlc_tiny_vqa_scenes.py
    Results: [{Task: Visual Question Answering, Dataset: Generated scenes, Metrics: null}]
